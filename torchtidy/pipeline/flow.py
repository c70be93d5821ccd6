"""From a trace or a live run to a report."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from torchtidy.errors import TorchtidyError
from torchtidy.model.run import Run
from torchtidy.pipeline.recurring import averaged
from torchtidy.pipeline.summarize import Conclusion, conclude, summarize
from torchtidy.report.perfetto import MarkedTrace
from torchtidy.report.report import Report
from torchtidy.rules.budget import Budget
from torchtidy.rules.settings import Settings, Slugs
from torchtidy.trace.reader import read_trace

__all__ = ["analyze", "build_report", "summarize"]

REPLAY_BUDGET_S = 20.0


def analyze(
    source: Any,
    *,
    select: Slugs | None = None,
    ignore: Slugs | None = None,
    threshold: float | str | None = None,
    scheduler: str | None = None,
) -> Report:
    """Report on a trace file, on the ranks of a job (a folder or a list), or on a `torch.profiler.profile`.

    `select` and `ignore` take pattern slugs. Findings below `threshold`, a share of the step, are minor.
    `scheduler` is the address of a Dask cluster to read the ranks on.
    """
    settings = Settings.load(select, ignore, threshold)
    if _is_path(source) and not os.path.isdir(source):
        return build_report(Run(read_trace(source, progress=True)), settings, benchmark=False)
    paths = [source] if _is_path(source) else source
    if isinstance(paths, Sequence) and all(map(_is_path, paths)):
        from torchtidy.pipeline.ranks.files import summarize_ranks

        return Report(summarize_ranks(paths, settings, scheduler=scheduler))
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].profiler.profile):
        from torchtidy.capture.foreign import trace_of

        return build_report(Run(trace_of(source)), settings, benchmark=False)
    raise TorchtidyError(
        f"cannot analyze a {type(source).__name__}: give a trace file, a folder or a torch.profiler.profile"
    )


def build_report(
    run: Run, settings: Settings, *, benchmark: bool = True, budget: Budget | None = None
) -> Report:
    """Without a budget, as for a saved trace, every pattern is checked and Ctrl-C ends it all."""
    long = run.recurring
    outcome = _conclude(run, settings, budget, replay_share=benchmark * (1.0 if long is None else 0.5))
    if long is not None and run.loop is not None and run.loop.period is not None:
        long_summary = _conclude(long, settings, budget, replay_share=float(benchmark)).summary
        outcome = averaged(outcome, long_summary, run.loop.period, settings.threshold)
    return Report(outcome.summary, marked_trace=MarkedTrace(run.trace, outcome.rows))


def _conclude(run: Run, settings: Settings, budget: Budget | None, *, replay_share: float) -> Conclusion:
    estimator = None
    if replay_share and run.graph is not None:
        from torchtidy.estimate.replay import Replayer

        budget = budget or Budget(REPLAY_BUDGET_S)
        estimator = Replayer(run, budget=budget, share=replay_share, threshold=settings.threshold)
    return conclude(run, settings, estimator, budget)


def _is_path(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))
