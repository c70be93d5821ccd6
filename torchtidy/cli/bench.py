"""`torchtidy bench`."""

import argparse

DESCRIPTION = (
    "Check and time the FX passes, before and after, forward and backward. Exits 1 if a check fails."
)
EXAMPLES = """\
torchtidy bench split-cat
torchtidy bench -o passes.md --device cuda
torchtidy bench vectorize-loop --device cuda --shapes report.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("passes", nargs="*", metavar="PASS", help="default: all of them")
    parser.add_argument(
        "-o", "--output", action="append", default=[], metavar="FILE", help="also save as .md or .json"
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    parser.add_argument("--compile", action="store_true", help="add Inductor, with and without the pass")
    parser.add_argument(
        "--shapes", metavar="REPORT", help="run the ops of a report's findings, not the pass's own cases"
    )


def main(args: argparse.Namespace) -> int:
    from torchtidy.report.benchmarks import check_benchmark_output

    for path in args.output:
        check_benchmark_output(path)

    from torchtidy.pipeline.bench import bench

    benchmarks = bench(*args.passes, device=args.device, compile=args.compile, shapes=args.shapes)
    for path in args.output:
        benchmarks.save(path)
    print(benchmarks)
    return int(any(result.check == "failed" for result in benchmarks.results))
