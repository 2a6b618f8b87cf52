import os
import signal

import pytest

# The hosted frameworks must not call home, here or in the processes that tests start.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_VERSION_CHECK="1", LANGSMITH_TRACING="false"
)


def pytest_configure():
    """A run in the background ignores these signals. Unlike that, a handler is not inherited."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """A timeout is there to end a hang, so a slow test's leaves room for a busy machine."""
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), optional=item.path.name == "test_recordings.py")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield), optional=False)


def _refuse_skip(report, optional):
    """CI installs every outside program, so a skip there is a hole in the tests.

    The recordings of hosted providers are not ours to ship, and so may be absent anywhere.
    """
    if report.skipped and os.environ.get("GREENROOM_TEST_NO_SKIPS") and not optional:
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr[-1]}"
    return report
