import asyncio
import re

import pytest

from greenroom import Runtime, connect
from tests.bus.receivers import Receiver, record, until_standing
from tests.plugins.test_webhook import SECRET, back_end  # noqa: F401


async def park():
    async with Runtime(".greenroom") as runtime:
        await runtime.bus.attach("job.*", Receiver(*"abc"), name="n", max_attempts=1)
        for name in "abc":
            await record(runtime, f"{name}", name)
        await until_standing(runtime, (0, 0, 3))


def test_parked_events_are_listed_retried_and_discarded(cli, refused):
    assert "no named subscription" in cli("subscriptions").err
    asyncio.run(park())
    assert cli("subscriptions").out.split()[5:] == ["n", "job.*", "0", "0", "3"]
    assert cli("subscriptions", "parked", "n").out.count("KeyError") == 3
    assert cli("subscriptions", "parked", "n", "--session", "b", "--json").json["data"] == "b"
    assert "Retried 1 parked event." in cli("subscriptions", "retry", "n", "--session", "b").out
    assert cli("subscriptions", "discard", "n", "--json").json == {"discarded": 2}
    listed = cli("subscriptions", "list", "--json").json
    assert listed == {"name": "n", "pattern": "job.*", "lag": 1, "held": 0, "parked": 0}
    cli("subscriptions", "drop", "n")
    assert "no subscription named 'n'" in refused("subscriptions", "retry", "n")


def test_serve_refuses_a_webhook_that_is_half_set_up(refused, offline):
    assert "GREENROOM_WEBHOOK_SECRET" in refused("serve", "--webhook", "http://127.0.0.1/hook")
    assert "--webhook URL" in refused("serve", "--webhook-topic", "turn.*")


@pytest.mark.slow
async def test_serve_posts_to_a_webhook(start, offline, back_end, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GREENROOM_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("GREENROOM_WEBHOOK_MAX_ATTEMPTS", "1")
    back_end.statuses = [503]
    served = start("serve", "--port", 0, "--webhook", back_end.url)
    served.expect("#token=")
    served.expect("\n")
    async with connect(re.search(r"http://\S+", served.text)[0]) as client:
        await (await client.sessions.create("a")).send("hi")
        await until_standing(client, (0, 0, 1), "webhook")
        assert (await client.bus.parked("webhook"))[0].data.status == "completed"
        await client.bus.retry("webhook")
        first, second = [await back_end.next() for _ in range(2)]
    assert first == second and "You said: hi" in first[0]["data"]["text"]
    assert SECRET not in served.text
