"""Runs tools and hooks: as functions, on threads, in processes and in actors."""
