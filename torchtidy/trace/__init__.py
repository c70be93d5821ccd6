"""Kineto JSON to an event tree with steps, Python frames and device work."""
