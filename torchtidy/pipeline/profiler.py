"""`torchtidy.profile()`."""

from __future__ import annotations

import sys
from types import TracebackType

from torchtidy import compat
from torchtidy.capture.loops import Block
from torchtidy.capture.results import run_of
from torchtidy.capture.session import Session, check_skip
from torchtidy.errors import TorchtidyError
from torchtidy.model.run import Run
from torchtidy.pipeline.flow import REPLAY_BUDGET_S
from torchtidy.pipeline.live import report_of
from torchtidy.report.report import Report
from torchtidy.rules.budget import Budget
from torchtidy.rules.settings import Settings, Slugs


def profile(
    *,
    skip: int = 0,
    select: Slugs | None = None,
    ignore: Slugs | None = None,
    threshold: float | str | None = None,
) -> Profile:
    """Watch the first 12 steps of a loop, after `skip` of them, and later only a long step that recurs.

        with torchtidy.profile() as prof:
            for batch in loader:
                train_step(batch)
                prof.step()  # optional where an optimizer steps
        print(prof.report())

    `select` and `ignore` take pattern slugs. Findings below `threshold`, a share of the step, are minor.
    """
    return Profile(skip, Settings.load(select, ignore, threshold))


class Profile:
    def __init__(self, skip: int, settings: Settings) -> None:
        self._skip = check_skip(skip)
        self._settings = settings
        self._session: Session | None = None
        self._run: Run | None = None

    def __enter__(self) -> Profile:
        if self._session is not None:
            raise TorchtidyError("this profile has been used already: call torchtidy.profile() again")
        self._session = Session(skip=self._skip, block=Block(sys._getframe(1)))
        self._session.open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._entered().close(interrupted=error is not None)

    @compat.hide_from_dynamo
    def step(self) -> None:
        """Mark the end of a step."""
        self._entered().step()

    def report(self, *, benchmark: bool = True, budget_s: float = REPLAY_BUDGET_S) -> Report:
        """Analyse what was captured. Inside the block, this ends the capture.

        With `benchmark`, each fix is replayed and timed at the run's own shapes. `budget_s` is for the whole
        analysis. After Ctrl-C, the report holds what was known by then.
        """
        budget = Budget(budget_s)
        run = self.run()
        return report_of(run, self._settings, self._entered().rank, benchmark=benchmark, budget=budget)

    def run(self) -> Run:
        """What patterns look at. Not part of the stable surface."""
        if self._run is None:
            self._run = run_of(self._entered(), "torchtidy.profile()")
        return self._run

    def _entered(self) -> Session:
        if self._session is None:
            raise TorchtidyError(
                "this profile has not started: use it as `with torchtidy.profile() as prof:`"
            )
        return self._session
