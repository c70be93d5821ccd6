"""How the step of a report relates to the loop that it was taken from."""

from msgspec import Struct


class Loop(Struct, kw_only=True):
    steps: int  # that were watched after the profiled ones
    wall_s: float  # that they took
    share: float = 1.0  # of that time, what the report's step stands for
    period: int | None = None  # the steps from one much longer step to the next, where that is regular
    recurring_s: float = 0.0  # of the report's step, the part that is such work spread over its period

    def speedup(self, of_step: float) -> float:
        """What the loop gains where the report's step becomes so many times faster."""
        return 1 / (1 - self.share + self.share / max(of_step, 1.0))
