"""Ends a workspace's processes and removes its folder once its owner has gone, even by SIGKILL."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress

import psutil

MARK = "TORCHTIDY_RERUN"  # set to a folder, in the environment of every process of a run
_MOST_SWEEPS = 20


def end_processes(folder: str) -> None:
    """By their mark, which also finds those that have left their parent and their session."""
    for _ in range(_MOST_SWEEPS):  # one may fork meanwhile
        marked = list(_marked(folder))
        if not marked:
            return
        for process in marked:
            with suppress(psutil.Error):
                process.kill()


def _marked(folder: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if f"{process.environ().get(MARK)}/".startswith(f"{folder}/"):
                yield process


if __name__ == "__main__":
    sys.stdin.buffer.read()  # until the owner's end of the pipe closes
    end_processes(sys.argv[1])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
