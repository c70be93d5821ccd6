"""Ops that take longer than their size explains."""

from .rule import SlowOp

__all__ = ["SlowOp"]
