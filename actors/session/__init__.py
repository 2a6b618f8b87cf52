"""The session's actor, its outbox and its jobs. Start at `actor.py`."""
