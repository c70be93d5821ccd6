"""Large tensors that are built only to be broadcast or multiplied."""

from .fx_pass import AvoidMaterialization
from .rule import NeedlessMaterialization

__all__ = ["AvoidMaterialization", "NeedlessMaterialization"]
