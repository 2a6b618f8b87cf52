"""A schedule is a timer that repeats."""

from datetime import UTC, datetime, timedelta

import pytest

from greenroom import InvalidArgument, KeyConflict, Timer, TurnNotFound
from greenroom.actors.values.cron import next_time
from tests.scripting import Gate, texts


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("cron", "after", "times"),
    [
        ("0 9 * * *", "2030-03-30T00:00", ["03-30T08:00", "03-31T07:00", "04-01T07:00"]),
        # 02:30 is skipped in spring, and comes twice in autumn.
        ("30 2 * * *", "2030-03-30T00:00", ["03-30T01:30", "03-31T01:00", "04-01T00:30"]),
        ("30 2 * * *", "2030-10-26T00:00", ["10-26T00:30", "10-27T00:30", "10-28T01:30"]),
        ("30 2 * * *", "2030-10-27T01:10", ["10-28T01:30"]),
        ("@daily", "2030-10-26T12:00", ["10-26T22:00", "10-27T23:00"]),
        ("0 * * * *", "2030-10-26T23:30", ["10-27T00:00", "10-27T01:00", "10-27T02:00"]),
    ],
)
def test_times_are_right_across_daylight_saving_time(cron, after, times):
    at = utc(after)
    for time in times:
        assert (at := next_time(cron, "Europe/Paris", at)) == utc(f"2030-{time}")


async def test_it_fires_once_after_downtime_keeps_its_id_and_can_be_cancelled(host):
    now = utc("2030-01-01T00:00")
    session = await host.session(runtime={"clock": lambda: now})
    timer = await session.schedule("report", cron="0 9 * * *", zone="Asia/Tokyo", key="daily")
    assert await session.timers() == [timer]
    for days in (5, 6):
        now = utc("2030-01-01T00:00") + timedelta(days=days)
        session = await host.restart()
        await session.wait_idle(20)
    assert await texts(session) == ["report", "done"] * 2
    due = utc("2030-01-08T00:00")
    same = Timer(timer.turn_id, due, "report", "0 9 * * *", "Asia/Tokyo")
    assert (
        await session.schedule("report", cron="0 9 * * *", zone="Asia/Tokyo", key="daily") == same
    )
    assert await session.timers() == [same]
    with pytest.raises(KeyConflict):
        await session.schedule("report", cron="0 8 * * *", zone="Asia/Tokyo", key="daily")
    await session.cancel_timer(timer.turn_id)
    assert await session.timers() == []
    with pytest.raises(TurnNotFound):
        await session.cancel_timer(timer.turn_id)


async def test_inputs_do_not_pile_up_behind_a_long_turn(host):
    now, gate = utc("2030-01-01T00:00"), Gate(approval=True)
    session = await host.session(gate.call, tools=[gate], runtime={"clock": lambda: now})
    await session.send("first")
    await session.schedule("tick", cron="* * * * *")
    for _ in range(3):
        now += timedelta(minutes=1)
        session = await host.restart()
        assert (await session.status()).queued_inputs == 1


@pytest.mark.parametrize(
    ("cron", "zone", "error"),
    [
        ("every day", "UTC", "is not a cron expression"),
        ("61 * * * *", "UTC", "bad minute"),
        ("0 0 31 2 *", "UTC", "is not a cron expression"),
        ("0 9 * * *", "Mars/Olympus", "is not a time zone"),
        ("0 9 * * *", "../../etc/passwd", "is not a time zone"),
        ("0 9 * * *", "Europe", "is not a time zone"),
        (9, "UTC", "cron must be text"),
    ],
)
async def test_a_wrong_expression_or_zone_is_refused(host, cron, zone, error):
    session = await host.session()
    with pytest.raises(InvalidArgument, match=error):
        await session.schedule("report", cron=cron, zone=zone)
    assert await session.timers() == []
