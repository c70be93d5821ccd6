"""How fast `analyze` is on saved traces, in how much memory, and how it scales.

    python -m benchmarks.reader [compare] [large] [scaling] [startup] [--traces DIR] [--hta-python PYTHON]

`compare` runs beside gunzip with `json.loads`, typed msgspec structs and Holistic Trace Analysis (which
is left out unless `--hta-python` has it, with pandas below 3). Every figure comes from a fresh process, with
the collector off and imports not timed. Times are CPU seconds, best of a few. Memory is the process's peak,
imports included.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

import torchtidy
from benchmarks import reader_contenders
from benchmarks.reader_traces import write_trace

_LEAST_EVENTS = 50_000
_MIB = 2**20


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_bytes / _MIB:,.0f} MiB"


def measure(contender: str, path: Path, *, repeats: int = 3, python: str = sys.executable) -> Measured:
    command = [python, reader_contenders.__file__, contender, str(path), str(repeats)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, check=True)
    return Measured(**json.loads(done.stdout.splitlines()[-1]))


def compare(options: argparse.Namespace, scratch: Path) -> list[dict[str, str]]:
    counts = {
        path: reader_contenders.text_of(str(path)).count(b'"ph"') for path in options.traces.glob("*.json.gz")
    }
    uncompressed = scratch / "generated.json"
    counts[uncompressed] = write_trace(uncompressed, steps=30)
    rows = []
    for path, events in sorted(counts.items(), key=lambda pair: -pair[1]):
        if events < _LEAST_EVENTS:
            break
        baseline, ours = measure("json_loads", path), measure("analyze", path)
        try:
            hta = measure("hta", path, repeats=1, python=options.hta_python)
        except subprocess.CalledProcessError:
            hta = None
        rows.append(
            {
                "Trace": path.name.removesuffix(".json.gz"),
                "Events": f"{events:,}",
                "gunzip + json.loads": str(baseline),
                "typed msgspec": str(measure("typed_msgspec", path)),
                "HTA load": str(hta or "did not run"),
                "our read and tree": str(measure("read", path)),
                "our whole analyze": str(ours),
                "vs json.loads (target 1.2x)": f"{ours.seconds / baseline.seconds:.2f}x",
                "vs HTA (target 0.33x)": f"{ours.seconds / hta.seconds:.2f}x" if hta else "",
            }
        )
    return rows


def large(options: argparse.Namespace, scratch: Path) -> list[dict[str, str]]:
    path = scratch / "large.json"
    write_trace(path, steps=1)
    events = write_trace(path, steps=int(options.gigabytes * 1e9 / path.stat().st_size) + 1)
    size, ours = path.stat().st_size, measure("analyze", path, repeats=1)
    path.unlink()
    return [
        {
            "Generated trace": f"{size / _MIB:,.0f} MiB",
            "Events": f"{events:,}",
            "analyze": str(ours),
            "Memory over file size (target 1x)": f"{ours.peak_bytes / size:.2f}x",
        }
    ]


def scaling(options: argparse.Namespace, scratch: Path) -> list[dict[str, str]]:
    cases: dict[str, tuple[str, int, dict[str, Any]]] = {
        "steps": ("steps", 10, {}),
        "ops in a step": ("layers", 2_000, {"steps": 2}),
        "loop iterations": ("iterations", 2_000, {"steps": 2, "layers": 10}),
        "findings": ("loops", 50, {"steps": 2, "layers": 10}),
    }
    rows = []
    for label, (key, size, fixed) in cases.items():
        results = []
        for factor in (1, 10):
            write_trace(scratch / "scaled.json", **fixed, **{key: size * factor})
            results.append(measure("analyze", scratch / "scaled.json", repeats=2))
        rows.append(_scaling_row(label, size, *results))
    return [
        *rows,
        _scaling_row("ranks (wall clock)", 16, _measure_ranks(scratch, 16), _measure_ranks(scratch, 160)),
    ]


def _measure_ranks(scratch: Path, count: int) -> Measured:
    """The work happens in other processes, so this is elapsed time, and the memory of the one that merges."""
    folder = scratch / f"ranks-{count}"
    folder.mkdir()
    for rank in range(count):
        write_trace(folder / f"rank{rank}.json", steps=3, rank=rank)
    start = time.perf_counter()
    merging = measure("analyze", folder, repeats=1)
    return Measured(time.perf_counter() - start, merging.peak_bytes)


def _scaling_row(label: str, size: int, small: Measured, big: Measured) -> dict[str, str]:
    return {
        "Ten times the": label,
        "From": f"{size:,}",
        "Before": str(small),
        "After": str(big),
        "Time (target about 10x)": f"{big.seconds / small.seconds:.1f}x",
    }


def startup(options: argparse.Namespace, scratch: Path) -> list[dict[str, str]]:
    write_trace(scratch / "small.json", steps=2, layers=10)
    commands = {
        "--help (target 0.3 s)": ["--help"],
        "analyze, tiny trace": ["analyze", scratch / "small.json"],
    }
    rows = []
    for label, arguments in commands.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "torchtidy", *arguments], capture_output=True, check=True)
            seconds.append(time.perf_counter() - start)
        rows.append({"torchtidy": label, "Wall clock": f"{min(seconds):.2f} s"})
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (compare, large, scaling, startup)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument(
        "--traces", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "traces"
    )
    parser.add_argument(
        "--hta-python", default=sys.executable, help="a Python that has HolisticTraceAnalysis"
    )
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the size of the large trace")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {', '.join(sorted(unknown))}")
    print(
        f"{platform.machine()}, {os.cpu_count()} cores; Python {platform.python_version()}, "
        f"torchtidy {torchtidy.__version__}, msgspec {version('msgspec')}, numpy {version('numpy')}"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts or parts:
            print(
                "\n" + tabulate(parts[name](options, Path(scratch)), "keys", "github", disable_numparse=True)
            )


if __name__ == "__main__":
    main()
