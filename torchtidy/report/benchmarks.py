"""The results of `torchtidy bench`, as a table, Markdown, JSON or a DataFrame."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from tabulate import tabulate

from torchtidy.errors import TorchtidyError
from torchtidy.files import check_writable, write_atomically
from torchtidy.report import markdown_text, terminal, wording

if TYPE_CHECKING:
    import pandas as pd

_HEADERS = ("case", "", "forward", "backward", "total", "spread", "speedup", "ops", "copied", "peak", "check")
_KERNEL_HEADERS = ("case", "", "kernel", "launches", "time")
_LONGEST_KERNEL_NAME = 90


class Kernel(Struct):
    name: str
    launches: int
    time_s: float


class Side(Struct, kw_only=True):
    """One version of a case. The counts are for forward and backward together."""

    total_s: float
    forward_s: float
    backward_s: float | None
    spread: float  # half the width of the median's 95% interval, as a share of it
    ops: int
    copied_bytes: int
    peak_bytes: int
    inductor_s: float | None = None
    kernels: list[Kernel] = []


class CaseResult(Struct, kw_only=True):
    pass_name: str
    case: str
    eager: Side | None = None
    rewritten: Side | None = None  # None where the pass declined
    check: str | None = None  # exact, close, rounding or failed
    note: str | None = None

    @property
    def speedup(self) -> float | None:
        return self.eager.total_s / self.rewritten.total_s if self.eager and self.rewritten else None

    @property
    def sides(self) -> dict[str, Side]:
        return {name: side for name, side in (("eager", self.eager), ("rewritten", self.rewritten)) if side}


def check_benchmark_output(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".md", ".json"):
        raise TorchtidyError(f"cannot tell the format of {path}: end it in .md or .json")
    check_writable(path)


class Benchmarks:
    """Times are seconds per call."""

    def __init__(self, results: list[CaseResult], *, hardware: str, torch_version: str) -> None:
        self.results = results
        self.hardware = hardware
        self._torch_version = torch_version

    def to_dict(self) -> dict[str, Any]:
        results = [msgspec.to_builtins(result) | {"speedup": result.speedup} for result in self.results]
        return {"hardware": self.hardware, "torch_version": self._torch_version, "results": results}

    def to_dataframe(self) -> pd.DataFrame:
        """One row per case, with columns such as `eager_total_s` and `rewritten_ops`."""
        import pandas as pd

        rows = [
            {"pass": result.pass_name, "case": result.case, "speedup": result.speedup, "check": result.check}
            | {
                f"{name}_{key}": value
                for name, side in result.sides.items()
                for key, value in msgspec.to_builtins(side).items()
            }
            | {"note": result.note, "hardware": self.hardware}
            for result in self.results
        ]
        return pd.DataFrame(rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write .md or .json."""
        check_benchmark_output(path)
        is_json = Path(path).suffix.lower() == ".json"
        content = (
            msgspec.json.format(msgspec.json.encode(self.to_dict())) if is_json else self._repr_markdown_()
        )
        write_atomically(path, content)

    def __str__(self) -> str:
        def table(rows: list[list[str]], headers: list[str]) -> str:
            return tabulate(rows, headers, disable_numparse=True)

        return terminal.encodable(self._render(wording.one_line, table, heading=""), sys.stdout)

    __repr__ = __str__

    def _repr_markdown_(self) -> str:
        return self._render(markdown_text.text, markdown_text.table, heading="### ") + "\n"

    def _render(
        self, text: Callable[[str], str], table: Callable[[list[list[str]], list[str]], str], heading: str
    ) -> str:
        blocks = [text(f"{self.hardware}; torch {self._torch_version}")]
        for name in dict.fromkeys(result.pass_name for result in self.results):
            results = [result for result in self.results if result.pass_name == name]
            compiled = any(side.inductor_s for result in results for side in result.sides.values())
            times = [row for result in results for row in _time_rows(result, compiled)]
            kernels = [row for result in results for row in _kernel_rows(result)]
            blocks.append(heading + name)
            for rows, headers in (
                (times, [*_HEADERS, *["Inductor"] * compiled]),
                (kernels, [*_KERNEL_HEADERS]),
            ):
                if rows:
                    blocks.append(table([list(map(text, row)) for row in rows], headers))
            blocks.append("\n".join(f"- {text(f'{it.case}: {it.note}')}" for it in results if it.note))
        return "\n\n".join(filter(None, blocks))


def _time_rows(result: CaseResult, compiled: bool) -> list[list[str]]:
    return [
        [
            result.case if side is result.eager else "",
            name,
            wording.duration(side.forward_s),
            "" if side.backward_s is None else wording.duration(side.backward_s),
            wording.duration(side.total_s),
            f"±{side.spread:.0%}",
            wording.times(result.speedup) if result.speedup and side is result.rewritten else "",
            f"{side.ops:,}",
            wording.byte_change(side.copied_bytes).lstrip("+"),
            wording.byte_change(side.peak_bytes).lstrip("+"),
            (result.check or "") if side is result.rewritten else "",
            *[wording.duration(side.inductor_s) if side.inductor_s else ""] * compiled,
        ]
        for name, side in result.sides.items()
    ]


def _kernel_rows(result: CaseResult) -> list[list[str]]:
    return [
        [
            result.case,
            name,
            wording.clipped(kernel.name, _LONGEST_KERNEL_NAME),
            f"{kernel.launches:,}",
            wording.duration(kernel.time_s),
        ]
        for name, side in result.sides.items()
        for kernel in side.kernels
    ]
