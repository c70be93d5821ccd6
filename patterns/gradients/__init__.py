"""Autograd work that training does not need."""

from .anomaly_mode import AnomalyMode
from .unused_gradients import UnusedGradients
from .zero_grad_fill import ZeroGradFill

__all__ = ["AnomalyMode", "UnusedGradients", "ZeroGradFill"]
