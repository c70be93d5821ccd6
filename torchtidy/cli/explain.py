"""`torchtidy explain`."""

import argparse
import sys

DESCRIPTION = "Show the manual of a pattern or a pass. With no name, list them all."
EXAMPLES = """\
torchtidy explain
torchtidy explain for-loop-indexing
torchtidy explain vectorize-loop
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="PATTERN", help="a pattern's slug, or a pass's name")


def main(args: argparse.Namespace) -> int:
    from torchtidy.packs import load_failures
    from torchtidy.report import manual_text
    from torchtidy.report.terminal import Style, write

    for failure in load_failures():
        print(f"warning: {failure}", file=sys.stderr)
    style = Style.of(sys.stdout)
    write(manual_text.index(style) if args.name is None else manual_text.entry(args.name, style), sys.stdout)
    return 0
