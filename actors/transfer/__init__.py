"""Import, export and fork."""
