"""`torchtidy.trace_handler()`."""

import os

import torch

from torchtidy.capture.foreign import trace_of
from torchtidy.capture.rank import current_rank
from torchtidy.integrations.outlet import Outlet, never_raising
from torchtidy.model.run import Run
from torchtidy.pipeline.live import report_of
from torchtidy.report.report import Report
from torchtidy.rules.settings import Settings, Slugs


class TraceHandler:
    def __init__(self, outlet: Outlet, settings: Settings) -> None:
        self.report: Report | None = None  # the latest
        self._outlet = outlet
        self._settings = settings

    def __call__(self, profiler: torch.profiler.profile) -> None:
        tag = "" if self.report is None else f"step{profiler.step_num}"
        with never_raising():
            rank = current_rank()
            self.report = report_of(Run(trace_of(profiler)), self._settings, rank, benchmark=False)
            self._outlet.deliver(self.report, rank, tag=tag)


def trace_handler(
    *paths: str | os.PathLike[str],
    show: bool = True,
    select: Slugs | None = None,
    ignore: Slugs | None = None,
    threshold: float | str | None = None,
) -> TraceHandler:
    """An `on_trace_ready` for `torch.profiler.profile` that prints a report, and saves it to each of `paths`.

    Later cycles of the profiler's schedule add their step to the name, as in `report.step20.html`.
    """
    return TraceHandler(Outlet(paths, show=show), Settings.load(select, ignore, threshold))
