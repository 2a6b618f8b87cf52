"""How long sessions are kept."""

from datetime import timedelta

from msgspec import Struct

from greenroom.bus import InvalidArgument

_LONGEST = timedelta(days=100 * 365)


class Retention(Struct, frozen=True, kw_only=True):
    """How long after its last activity a session is archived, and deleted. None is never.

    Raises:
        InvalidArgument: Neither age is given, one is not a positive `timedelta`, or sessions
            would be deleted before they are archived.
    """

    archive_after: timedelta | None = None
    delete_after: timedelta | None = None

    def __post_init__(self) -> None:
        archive, delete = self.archive_after, self.delete_after
        if archive is None and delete is None:
            raise InvalidArgument("a Retention needs archive_after, delete_after or both")
        for name, age in (("archive_after", archive), ("delete_after", delete)):
            # A bare 30 that was meant as days would delete a store in half a minute.
            if not (age is None or (isinstance(age, timedelta) and timedelta() < age <= _LONGEST)):
                raise InvalidArgument(
                    f"{name} must be a timedelta above zero and up to 100 years, such as "
                    f"timedelta(days=30); not {age!r:.80}"
                )
        if archive and delete and delete <= archive:
            raise InvalidArgument("delete_after must be longer than archive_after")
