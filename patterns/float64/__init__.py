"""Arithmetic in float64 that nobody asked for."""

from .rule import Float64Compute

__all__ = ["Float64Compute"]
