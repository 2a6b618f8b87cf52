"""What callers hold: `Sessions`, `Session` and `Turn`."""
