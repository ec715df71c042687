"""Nested differentiation."""
