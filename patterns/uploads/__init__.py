"""Tensors that are made on the host and then copied to a device."""

from .fx_pass import CreateOnDevice
from .rule import ExtraCudaCopy

__all__ = ["CreateOnDevice", "ExtraCudaCopy"]
