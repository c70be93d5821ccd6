"""The time that the report of a live run may take."""

from time import perf_counter

INTERRUPTED = "the analysis was interrupted"
OUT_OF_TIME = "the analysis ran out of time (budget_s)"
# A small budget is meant to cut the replays short, and would otherwise leave nothing to report.
LEAST_CHECKING_S = 10.0


class Budget:
    """It starts when it is made. Ctrl-C uses it up, so that the report holds what is known by then."""

    def __init__(self, seconds: float) -> None:
        self.was_interrupted = False
        self._started = perf_counter()
        self._seconds = seconds

    @property
    def remaining_s(self) -> float:
        return 0.0 if self.was_interrupted else self._seconds - (perf_counter() - self._started)

    @property
    def stop_reason(self) -> str | None:
        """Why no further pattern is to be checked."""
        if self.was_interrupted:
            return INTERRUPTED
        return OUT_OF_TIME if perf_counter() - self._started > max(self._seconds, LEAST_CHECKING_S) else None
