"""Profiling a live loop: the schedule, step detection and recording."""
