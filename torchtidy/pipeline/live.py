"""From a live run to the report of this process, which may be one rank of many."""

import os

from torchtidy.capture.heap import old_objects_frozen
from torchtidy.capture.rank import Rank
from torchtidy.model.run import Run
from torchtidy.pipeline.flow import build_report
from torchtidy.pipeline.ranks.reduction import rank_row
from torchtidy.report.report import Report, summary_of
from torchtidy.rules.budget import INTERRUPTED, Budget
from torchtidy.rules.settings import Settings


def report_of(
    run: Run, settings: Settings, rank: Rank | None, *, benchmark: bool, budget: Budget | None = None
) -> Report:
    if budget is not None and run.incomplete == INTERRUPTED:
        budget.was_interrupted = True
    with old_objects_frozen():
        report = build_report(run, settings, benchmark=benchmark, budget=budget)
    if rank is None:
        return report
    summary = summary_of(report)
    summary.ranks = [rank_row(run, summary, rank=rank.number, world_size=rank.world_size or None)]
    return RankReport(report, rank)


class RankReport(Report):
    """The report of one rank. Ranks that are all told to save to one path keep their files apart."""

    def __init__(self, report: Report, rank: Rank) -> None:
        vars(self).update(vars(report))
        self._rank = rank

    def save(self, path: str | os.PathLike[str]) -> None:
        super().save(self._kept_apart(path))

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        super().export_trace(self._kept_apart(path))

    def redacted(self) -> Report:
        return RankReport(super().redacted(), self._rank)

    def _kept_apart(self, path: str | os.PathLike[str]) -> str | os.PathLike[str]:
        return path if self._rank.number == 0 or self._rank.is_named_in(path) else self._rank.own(path)
