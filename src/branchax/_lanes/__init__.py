"""Compaction: running each piece of work on only the lanes that need it."""
