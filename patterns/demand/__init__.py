"""Results of which only a part is ever used."""

from .padding import Padding
from .unused_results import UnusedResults

__all__ = ["Padding", "UnusedResults"]
