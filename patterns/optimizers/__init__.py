"""Updates that go through the parameters one by one."""

from .per_parameter_loop import PerParameterLoop
from .single_tensor_optimizer import SingleTensorOptimizer

__all__ = ["PerParameterLoop", "SingleTensorOptimizer"]
