from tests.hosting import host  # noqa: F401
