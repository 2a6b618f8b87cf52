"""What the handles need of a runtime. Shards give them another `store` and `mail`."""

from msgspec import Struct

from ..session.agents import AgentRegistry
from ..session.family import Family
from ..session.mail import Mail
from ..session.settings import Settings
from ..session.store import Store
from ..values import ids


class Ports(Struct, frozen=True, eq=False):
    store: Store
    mail: Mail
    family: Family
    agents: AgentRegistry
    settings: Settings

    def new_session_id(self, wanted: str | None) -> str:
        if wanted is None:
            return f"{self.settings.random.getrandbits(96):024x}"
        return ids.check_new_id(wanted)
