"""Large tensors that are built only to be broadcast or multiplied."""

from .rule import NeedlessMaterialization

__all__ = ["NeedlessMaterialization"]
