"""Tensors and filters that are larger than what they hold."""

from .copies import WorkOnCopies
from .intermediates import OversizedIntermediate
from .separable_filter import SeparableFilter

__all__ = ["OversizedIntermediate", "SeparableFilter", "WorkOnCopies"]
