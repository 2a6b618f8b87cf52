"""Every example runs as it is written."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PRINTS = {
    "many_sessions.py": ["1000 sessions answered", "998001"],
    "tool_actor.py": ["reserved 2", "only 1 left", "in the cart: hat, scarf"],
    "subscribe.py": ["callback: session.archived", "loop: turn.finished completed", "channel-7"],
    "survive_a_crash.py": ["exit -9", "Outcome unknown", "charges made: 1\n"],
    "wait_for_a_webhook.py": ["exit -9", "webhook: 204", "shipped A-17, paid by R-42", "sent: 1\n"],
    "approvals.py": ["waiting for approval: refund", "refunded 450 cents of A-17"],
    "host_pydantic_ai.py": ["waiting for approval: refund", "restarted\nDone: refunded 450"],
    "host_openai_agents.py": ["waiting for approval: refund", "Billing again: it takes three"],
    "host_langgraph.py": ["asked: Publish", "'status': 'published'"],
    "support_desk.py": [
        "globex sees: []",
        "approved by sam",
        "of $1",
        "acme owes $1.00",
        "globex owes $0.00",
    ],
    "sub_agents.py": ["$$", "the whole turn used"],
}
SLOW = ("host_", "many_sessions", "support_desk", "wait_for_a_webhook")  # each takes seconds


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path.name, marks=[pytest.mark.slow] if path.name.startswith(SLOW) else [])
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_an_example_prints_what_it_is_there_to_show(example, tmp_path):
    printed = run(tmp_path, ROOT / "examples" / example)
    assert [text for text in PRINTS[example] if text not in printed] == []
