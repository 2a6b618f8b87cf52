"""Flags, environment variables and greenroom.toml."""
