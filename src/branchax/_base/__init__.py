"""Checks of arguments, saved files and progress bars."""
