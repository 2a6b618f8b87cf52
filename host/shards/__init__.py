"""One store served by several processes, placed and restarted by Ray. It needs the `ray` extra.

Start at `front.py`. A call goes through the ports in `routing.py`, finds its session's shard in
`directory.py`, travels over `link.py`, is received by `connection.py` inside the Ray actor of
`shard.py`, and is carried out by `handlers.py`.
"""

from .front import Shards
from .wire import ShardUnavailable

__all__ = ["ShardUnavailable", "Shards"]
