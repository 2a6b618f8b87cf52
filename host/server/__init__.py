"""A runtime behind HTTP: the API, its streams, the console and the metrics."""

from .access import Grant
from .app import create_app
from .local import Local
from .serving import serve

__all__ = ["Grant", "Local", "create_app", "serve"]
