"""Pure functions that decide on a command and apply an event. No I/O, and no asyncio."""
