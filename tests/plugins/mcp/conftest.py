import pytest


@pytest.fixture(autouse=True)
def apart_from_the_user(monkeypatch, tmp_path):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)  # the SDK's server calls it
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
