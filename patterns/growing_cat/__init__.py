"""Tensors that grow by being joined again and again."""

from .fx_pass import HoistCat
from .rule import GrowingCat

__all__ = ["GrowingCat", "HoistCat"]
