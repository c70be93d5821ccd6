"""`torchtidy diff`."""

import argparse
import sys

DESCRIPTION = "Compare two saved reports: step time, findings gone, new and changed, and the saving achieved."
EXAMPLES = """\
torchtidy run -o before.json train.py    # then make the edits
torchtidy run -o after.json train.py
torchtidy diff before.json after.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", help="the earlier .json report")
    parser.add_argument("after", help="the later .json report")


def main(args: argparse.Namespace) -> int:
    from torchtidy.report import comparison_text, stored
    from torchtidy.report.comparison import compare
    from torchtidy.report.terminal import Style, write

    comparison = compare(stored.load(args.before), stored.load(args.after))
    write(comparison_text.render(comparison, Style.of(sys.stdout)), sys.stdout)
    return 0
