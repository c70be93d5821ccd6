"""Tensors that are made on the host and then copied to a device."""

from .rule import ExtraCudaCopy

__all__ = ["ExtraCudaCopy"]
