"""`torchtidy analyze`."""

import argparse

from torchtidy.cli.options import add_report_options

DESCRIPTION = (
    "Report on traces that torch.profiler saved. Several files, or a folder, are the ranks of one job."
)
EXAMPLES = """\
torchtidy analyze trace.json.gz
torchtidy analyze -o report.html -o report.json logs/
torchtidy analyze --fail-above 5% --baseline report.json trace.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs="+", metavar="TRACE|DIR", help="Kineto traces, or folders of them")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="read the ranks on this Dask cluster")
    add_report_options(parser)


def main(args: argparse.Namespace) -> int:
    from torchtidy.cli.delivery import Delivery
    from torchtidy.pipeline.flow import analyze

    delivery = Delivery(args)
    delivery.refuse_to_overwrite(args.traces)
    report = analyze(
        args.traces if len(args.traces) > 1 else args.traces[0],
        select=args.select,
        ignore=args.ignore,
        threshold=args.threshold,
        scheduler=args.scheduler,
    )
    return delivery.deliver(report)
