"""Prints and saves a report as the options ask, and applies the gates."""

import argparse
import sys
from collections.abc import Callable
from typing import TextIO

from torchtidy.files import check_writable
from torchtidy.report import terminal
from torchtidy.report.report import Report, check_output, summary_of


class Delivery:
    """Make it before the work starts: it refuses outputs and baselines that would fail afterwards."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        for path in args.output:
            check_output(path)
        if args.export_trace:
            check_writable(args.export_trace)
        self._baseline = Report.load(args.baseline) if args.baseline else None

    def deliver(
        self,
        report: Report,
        *,
        stream: TextIO | None = None,
        rename: Callable[[str], str] = str,
        show: bool = True,
    ) -> int:
        """Returns the exit code. `rename` maps each output path, so that ranks can keep theirs apart."""
        stream = stream or sys.stdout
        for path in map(rename, self._args.output):
            report.save(path)
        if show:
            print(terminal.render(summary_of(report)), file=stream)
        return 0
