"""The results of the pass benchmarks that ship with torchtidy. `make pass-results` writes them."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from torchtidy.fx.base import Case
from torchtidy.report import wording

FILE = Path(__file__).with_suffix(".json")


class Figures(Struct):
    before: int | float
    after: int | float | None  # None where the pass left the case alone


class Series(Struct):
    """One figure for each case of a pass, all from one run."""

    hardware: str
    torch_version: str
    cases: dict[str, Figures]  # by `case_key`


class PassResults(Struct, omit_defaults=True):
    cpu: Series | None = None  # seconds
    kernels: Series | None = None
    copies: Series | None = None  # and fills, which the device does without a kernel
    gpu: Series | None = None  # seconds, from a real card


@dataclass(frozen=True)
class ResultColumn:
    header: str
    cells: list[str]  # one for each case
    source: str  # a sentence on where the figures come from


@cache
def load() -> dict[str, PassResults]:
    return msgspec.json.decode(FILE.read_bytes(), type=dict[str, PassResults])


def case_key(case: Case) -> str:
    """With a checksum of the shapes, so that a case that has changed loses its stored result."""
    return f"{case.name} #{zlib.crc32(repr((case.shapes, case.backward)).encode()):08x}"


def columns(pass_name: str, cases: Sequence[Case]) -> Iterator[ResultColumn]:
    """What is stored for these cases, which for a third party's pass is nothing."""
    stored = load().get(pass_name, PassResults())
    counted = (
        "are counts from a simulated GPU (torch {torch}), on which a cuBLAS or cuDNN call is one kernel."
    )
    has_copies = stored.copies and any(it.before or it.after for it in stored.copies.cases.values())
    kinds: list[tuple[Series | None, str, Callable[[Figures], str], str]] = [
        (stored.cpu, "CPU time", _times, "CPU times are from {hardware} (torch {torch})."),
        (stored.kernels, "CUDA kernels (simulated)", _counts, f"CUDA kernels {counted}"),
        (stored.copies if has_copies else None, "CUDA copies (simulated)", _counts, "So are the copies."),
        (stored.gpu, "GPU time", _times, "GPU times are from {hardware} (torch {torch})."),
    ]
    for series, header, show, source in kinds:
        figures = [series.cases.get(case_key(case)) for case in cases] if series else []
        if series and any(figures):
            cells = [show(each) if each else "" for each in figures]
            yield ResultColumn(
                header, cells, source.format(hardware=series.hardware, torch=series.torch_version)
            )


def _times(figures: Figures) -> str:
    before = wording.duration(figures.before)
    if figures.after is None:
        return f"{before}, not rewritten"
    return f"{before} → {wording.duration(figures.after)} ({wording.times(figures.before / figures.after)})"


def _counts(figures: Figures) -> str:
    return f"{figures.before:,.0f}" + (
        ", not rewritten" if figures.after is None else f" → {figures.after:,.0f}"
    )
