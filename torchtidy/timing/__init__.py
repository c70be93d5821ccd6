"""Timers and memory meters for each kind of device."""
