"""This process's place in a distributed job. Nothing here talks to another rank."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch


class Rank(NamedTuple):
    number: int
    world_size: int

    def own(self, path: str | os.PathLike[str]) -> str:
        """`report.html` becomes `report.rank3.html`."""
        return with_tag(path, f"rank{self.number}")

    def is_named_in(self, path: str | os.PathLike[str]) -> bool:
        """As in `rank3/report.html`, `rank_03.json` or `report-3.html`."""
        spelled_out = re.search(rf"rank[-_=]?0*{self.number}(?!\d)", "/".join(Path(path).parts[-2:]), re.I)
        return bool(spelled_out or re.search(rf"(?:^|[-_.])r?{self.number}\.\w+(?:\.gz)?$", Path(path).name))


def current_rank() -> Rank | None:
    """None outside a job of several ranks."""
    rank = None
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    else:
        with suppress(KeyError, ValueError):
            rank = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return rank if rank is not None and rank.world_size > 1 else None


def with_tag(path: str | os.PathLike[str], tag: str) -> str:
    return re.sub(r"(\.\w+(?:\.gz)?)?$", rf".{tag}\1", os.fspath(path), count=1)
