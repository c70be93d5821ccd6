"""Tensors that grow by being joined again and again."""

from .rule import GrowingCat

__all__ = ["GrowingCat"]
