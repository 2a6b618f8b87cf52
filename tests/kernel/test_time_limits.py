import asyncio

import pytest

from greenroom.kernel import TimeLimits


async def hang(limits, seconds):
    with limits.of(seconds):
        await asyncio.Event().wait()


async def test_each_limit_ends_its_own_wait_and_no_other():
    limits = TimeLimits()
    endless, long, *short = [asyncio.create_task(hang(limits, s)) for s in (None, 60, 0.02, 0.01)]
    ended = await asyncio.gather(*short, return_exceptions=True)
    assert [type(each) for each in ended] == [TimeoutError] * 2
    assert endless.cancel() and long.cancel()
    await asyncio.wait([endless, long])
    assert endless.cancelled() and long.cancelled()


async def test_a_task_that_has_timed_out_is_not_left_cancelled():
    with pytest.raises(TimeoutError):
        await hang(TimeLimits(), 0.001)
    assert asyncio.current_task().cancelling() == 0
