import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[3] / "docs" / "test-kit.md").read_text()
PROGRAMS = re.findall(r"```python\n([^`]*)```\s*```text\n([^`]*)```", PAGE)
COUNTS = re.compile(r"\d+ (crashes|more)")  # on a slow machine a run is suspended more often


@pytest.mark.slow
def test_each_program_prints_what_the_page_shows(tmp_path):
    assert len(PROGRAMS) == 3
    for code, shown in PROGRAMS:
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        assert COUNTS.sub("", printed) == COUNTS.sub("", shown)
