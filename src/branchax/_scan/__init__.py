"""Scans that choose their schedule."""
