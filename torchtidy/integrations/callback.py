"""What the callbacks for training frameworks share."""

import os
from contextlib import ExitStack

from torchtidy.capture.results import run_of
from torchtidy.capture.session import Session, check_skip
from torchtidy.integrations.outlet import Outlet, never_raising
from torchtidy.pipeline.flow import REPLAY_BUDGET_S
from torchtidy.pipeline.live import report_of
from torchtidy.report.report import Report
from torchtidy.rules.budget import Budget
from torchtidy.rules.settings import Settings, Slugs


class ProfilingCallback:
    def __init__(
        self,
        *paths: str | os.PathLike[str],
        skip: int = 0,
        benchmark: bool = True,
        show: bool = True,
        select: Slugs | None = None,
        ignore: Slugs | None = None,
        threshold: float | str | None = None,
    ) -> None:
        """Print a report once enough steps have run, and save it to each of `paths`. It stays in `report`."""
        self.report: Report | None = None
        self._outlet = Outlet(paths, show=show)
        self._settings = Settings.load(select, ignore, threshold)
        self._skip = check_skip(skip)
        self._benchmark = benchmark
        self._session: Session | None = None
        self._source = ""
        self._hooks = ExitStack()  # a subclass's own, which last as long as the session

    def __getstate__(self) -> dict[str, object]:
        """A trainer is pickled along with a model that refers to it."""
        return vars(self) | {"_session": None, "_hooks": ExitStack(), "report": None}

    def _start(self, source: str) -> None:
        self._abandon()
        self._source = source
        self._session = Session(skip=self._skip)
        self._session.open(detect_steps=False)

    def _step(self) -> None:
        if self._session is not None:
            self._session.step()
            if self._session.has_enough:
                self._finish()

    def _finish(self) -> None:
        if session := self._release():
            with never_raising():
                budget = Budget(REPLAY_BUDGET_S)
                run = run_of(session, self._source)
                self.report = report_of(
                    run, self._settings, session.rank, benchmark=self._benchmark, budget=budget
                )
                self._outlet.deliver(self.report, session.rank)
                if budget.was_interrupted:  # it was meant for the training
                    raise KeyboardInterrupt

    def _abandon(self) -> None:
        if session := self._release():
            session.close(interrupted=True)

    def _release(self) -> Session | None:
        self._hooks.close()
        session, self._session = self._session, None
        return session
