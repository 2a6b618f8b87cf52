"""Opens a runtime or a client, and runs turns in it."""
