"""Timing and comparing tensor code of our own inside the user's process."""
