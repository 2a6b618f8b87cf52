import pytest

from tests.hosting import host  # noqa: F401
from tests.plugins.frameworks.conftest import build, server  # noqa: F401


@pytest.fixture
def traces():
    pytest.importorskip("opentelemetry.sdk")
    from tests.plugins.tracing.recording import Traces

    return Traces()
