"""The program that opens docs/scaling.md, with its store behind PgBouncer."""

import os
import re
import subprocess
import sys

import pytest

from tests.host.shards.isolation import CHECKOUT, is_isolated
from tests.plugins.postgres.pgbouncer import MISSING, PROGRAM, PgBouncer


@pytest.mark.skipif(not PROGRAM, reason=MISSING)
@pytest.mark.timeout(300)
def test_the_program_prints_what_the_page_shows(server, url, tmp_path):
    assert is_isolated()
    text = (CHECKOUT / "docs/scaling.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL).groups()
    with PgBouncer(server, pool_mode="session", default_pool_size=27) as pooler:
        settings = os.environ | {"DATABASE_URL": pooler.route(url), "HOME": str(tmp_path)}
        printed = subprocess.check_output([sys.executable, "-c", code], env=settings, text=True)
    assert printed == shown
