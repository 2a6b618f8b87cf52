"""A shard that hangs on a healthy node is restarted, and no input is lost or repeated."""

import os
import signal

from tests.host.shards.cast import id_on, place_of
from tests.host.shards.isolated.failing import is_running, load


async def test_a_stopped_shard_is_restarted_and_the_other_is_left_alone(front, tmp_path):
    async with front(hang_seconds=5) as host:
        probes = [await host.sessions.create(id_on(number)) for number in (0, 1)]
        (stopped, _), healthy = [await place_of(probe) for probe in probes]
        async with load(host, tmp_path):
            os.kill(stopped, signal.SIGSTOP)
            assert (await place_of(probes[0]))[0] != stopped
        assert not is_running(stopped)
        assert await place_of(probes[1]) == healthy
