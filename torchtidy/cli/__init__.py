"""The `torchtidy` command.

Each command is a module here with `DESCRIPTION`, `EXAMPLES`, `add_arguments(parser)` and `main(args) -> int`.
It imports what is slow to load inside `main`, so that help answers at once.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from textwrap import indent
from types import ModuleType
from typing import NoReturn

from torchtidy import __version__
from torchtidy.errors import TorchtidyError, unknown_name

_COMMANDS = {
    "run": "profile a training script, unchanged",
    "analyze": "report on saved traces",
    "explain": "show the manual of a pattern, or list them all",
    "bench": "benchmark the FX passes",
    "fix": "turn a slow script into a patch that is proven faster",
    "compare": "run two versions of a script in turns: which is faster, and are the numbers the same?",
    "diff": "compare the reports from before and after a change",
}
_DESCRIPTION = "Find what makes a PyTorch step slow, and what fixing it saves."
_EXAMPLES = """\
torchtidy run -o report.html train.py --epochs 1
torchtidy analyze trace.json.gz
torchtidy explain split-cat
torchtidy bench split-cat --device cuda
torchtidy fix -o faster.patch train.py
torchtidy compare --against main train.py
torchtidy diff before.json after.json
"""
_EXIT_CODES = "exit codes: 0 done, 1 a gate tripped, 2 bad usage or input"
_BAD_INPUT = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TorchtidyError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        command, args = parse(sys.argv[1:] if argv is None else argv)
        return int(command.main(args))
    except TorchtidyError as error:
        from torchtidy.report.wording import one_line

        print(f"torchtidy: error: {one_line(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout on exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED


def parse(arguments: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    """The command that the arguments name, and its options."""
    if not arguments or arguments[0].startswith("-"):
        parser = _main_parser()
        parser.parse_args(arguments)  # answers --help and --version
        parser.error(f"name a command: {', '.join(_COMMANDS)}")
    name, *rest = arguments
    if name not in _COMMANDS:
        raise unknown_name("command", name, _COMMANDS)
    command = import_module(f"torchtidy.cli.{name}")
    parser = _parser(f"torchtidy {name}", command.DESCRIPTION, command.EXAMPLES)
    command.add_arguments(parser)
    return command, parser.parse_args(rest)


def _parser(prog: str, description: str, examples: str) -> _Parser:
    return _Parser(
        prog=prog,
        description=description,
        epilog=f"examples:\n{indent(examples.strip(), '  ')}\n\n{_EXIT_CODES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def _main_parser() -> _Parser:
    parser = _parser("torchtidy", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("--version", action="version", version=f"torchtidy {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
