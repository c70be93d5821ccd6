"""`torchtidy.profile()`."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import TYPE_CHECKING

from torchtidy import compat
from torchtidy.analysis.run import Run
from torchtidy.analysis.settings import Settings, Slugs
from torchtidy.capture.loops import Block
from torchtidy.capture.session import Session
from torchtidy.capture.take import run_from
from torchtidy.errors import TorchtidyError, one_line
from torchtidy.trace.assemble import assemble
from torchtidy.trace.collect import Collector
from torchtidy.trace.header import Header

if TYPE_CHECKING:
    from torchtidy.report.report import Report


def profile(
    *,
    skip: int = 0,
    select: Slugs | None = None,
    ignore: Slugs | None = None,
    threshold: float | str | None = None,
) -> Profile:
    """Watch the first 12 steps of a loop, after `skip` of them, and then let it run at full speed.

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
        if isinstance(skip, bool) or not isinstance(skip, int) or skip < 0:
            raise TorchtidyError(f"skip must be a number of steps, 0 or more, not {skip!r}")
        self._skip = skip
        self._settings = settings
        self._session: Session | None = None
        self._run: Run | None = None

    def __enter__(self) -> Profile:
        self._start(Block(sys._getframe(1)))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._entered().close(interrupted=error is not None)

    @compat.hide_from_dynamo
    def step(self) -> None:
        """Mark the end of a step."""
        self._entered().step()

    def report(self, *, benchmark: bool = True, budget_s: float = 20.0) -> Report:
        """Analyse what was captured. Inside the block, this ends the capture.

        With `benchmark`, each fix is replayed and timed at the run's own shapes, for `budget_s` in all.
        """
        from torchtidy.flow import build_report

        return build_report(self.run(), self._settings, benchmark=benchmark, budget_s=budget_s)

    def run(self) -> Run:
        """What patterns look at. Not part of the stable surface."""
        if self._run is None:
            session = self._entered()
            session.close()
            self._run = _run_of(session)
        return self._run

    def _start(self, block: Block | None) -> None:
        if self._session is not None:
            raise TorchtidyError("this profile has been used already: call torchtidy.profile() again")
        self._session = Session(skip=self._skip, block=block)
        self._session.open()

    def _entered(self) -> Session:
        if self._session is None:
            raise TorchtidyError(
                "this profile has not started: use it as `with torchtidy.profile() as prof:`"
            )
        return self._session


def _run_of(session: Session) -> Run:
    run = Run(assemble(Collector(), Header(), "", []))
    try:
        run = run_from(session.takes, session.folder) if session.takes else run
    except Exception as error:
        run.warnings.append(f"What was captured could not be read: {one_line(error)}")
    if 0 < session.skip >= session.steps and not session.takes:
        run.warnings.append(f"Nothing was profiled: skip={session.skip}, but only {session.steps} steps ran.")

    times = [end.seconds_since(start) for start, end in session.timed]
    if not times and not len(run.trace.host):
        times = [session.left.seconds_since(session.entered) / max(session.steps, 1)]
    run.unprofiled_steps_s = tuple(times)
    run.trace.source = "torchtidy.profile()"
    run.facts = session.probes.stop()
    run.threads = session.threads
    run.warnings += [*session.warnings, *session.probes.warnings]
    session.takes.clear()
    return run
