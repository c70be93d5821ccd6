"""From a trace or a live run to a report."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from torchtidy.errors import TorchtidyError
from torchtidy.model.run import Run
from torchtidy.pipeline.summarize import conclude, summarize
from torchtidy.report.perfetto import MarkedTrace
from torchtidy.report.report import Report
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
    run: Run, settings: Settings, *, benchmark: bool = True, budget_s: float = REPLAY_BUDGET_S
) -> Report:
    estimator = None
    if benchmark and run.graph is not None:
        from torchtidy.estimate.replay import Replayer

        estimator = Replayer(run, budget_s=budget_s, threshold=settings.threshold)
    outcome = conclude(run, settings, estimator)
    return Report(outcome.summary, marked_trace=MarkedTrace(run.trace, outcome.rows))


def _is_path(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))
