"""Time that ranks spend communicating or waiting."""

from .data_parallel import DataParallel
from .exposed_communication import ExposedCommunication
from .redundant_allreduce import RedundantAllreduce
from .straggler import Straggler

__all__ = ["DataParallel", "ExposedCommunication", "RedundantAllreduce", "Straggler"]
