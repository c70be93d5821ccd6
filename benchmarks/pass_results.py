"""Regenerates the results of the pass benchmarks that ship with torchtidy: `make pass-results`.

    python -m benchmarks.pass_results [PASS ...]            # CPU times, and launches on the simulated GPU
    python -m benchmarks.pass_results --gpu cuda-results    # add the times of a `make test-cuda` on a card

It needs a CUDA build of torch, and a quiet machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import torch

import torchtidy
from benchmarks.harness import steady_process
from tests.simulated_gpu.build import environment
from torchtidy.fx.registry import select_passes
from torchtidy.measure.timers import hardware_name
from torchtidy.report.benchmarks import Side
from torchtidy.report.pass_results import FILE, Figures, PassResults, Series, case_key, load

Row = dict[str, Any]


def case_rows(name: str, device: str) -> Iterator[Row]:
    """A pass's benchmarks as flat rows. `after` is None where the pass declined."""
    (fix_pass,) = select_passes([name])
    for case, result in zip(fix_pass.cases(), torchtidy.bench(name, device=device).results, strict=True):
        row: Row = {"pass": name, "case": case_key(case), "speedup": result.speedup}
        for when, side in (("before", result.eager), ("after", result.rewritten)):
            row[f"{when}_s"] = side and float(f"{side.total_s:.3g}")
            row[f"{when}_kernels"] = side and _launches(side, copies=False)
            row[f"{when}_copies"] = side and _launches(side, copies=True)
        yield row | {
            "check": result.check,
            "note": result.note,
            "problems": [result.note] * (result.check == "failed"),
        }


def _launches(side: Side, *, copies: bool) -> int:
    return sum(it.launches for it in side.kernels if it.name.startswith(("Memcpy", "Memset")) == copies)


def series_of(rows: Sequence[Row], name: str, figure: str, hardware: str, torch_version: str) -> Series:
    mine = [row for row in rows if row["pass"] == name]
    if failed := [f"{name}, {row['case']}: {row['note']}" for row in mine if row["problems"]]:
        sys.exit("nothing was stored, since a benchmark failed its check:\n" + "\n".join(failed))
    ran = [row for row in mine if row["before_s"] is not None]
    cases = {row["case"]: Figures(row[f"before_{figure}"], row[f"after_{figure}"]) for row in ran}
    return Series(hardware, torch_version.partition("+")[0], cases)


def launch_counts(names: Sequence[str]) -> list[Row]:
    """On the simulated GPU. Its times are made up, so they must not decide whether a pass applies."""
    with (
        mock.patch("torchtidy.fx.editor.require_faster", return_value="not timed"),
        mock.patch("torchtidy.pipeline.bench._TIMING_S", 0),
    ):
        return [row for name in names for row in case_rows(name, "cuda")]


def measure(results: dict[str, PassResults], names: Sequence[str]) -> None:
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, "-m", "benchmarks.pass_results", "--count-into", file.name, *names]
        subprocess.run(command, env=environment(), check=True)
        counted = json.load(file)
    for name in names:
        stored = results.setdefault(name, PassResults())
        stored.cpu = series_of(
            list(case_rows(name, "cpu")), name, "s", hardware_name("cpu"), torch.__version__
        )
        stored.kernels = series_of(counted, name, "kernels", "simulated GPU", torch.__version__)
        stored.copies = series_of(counted, name, "copies", "simulated GPU", torch.__version__)


def add_gpu_times(results: dict[str, PassResults], names: Sequence[str], folder: Path) -> None:
    if not (folder / "results.json").exists():
        sys.exit(f"{folder} has no results.json: give the folder that `make test-cuda` wrote")
    run = json.loads((folder / "results.json").read_text())
    if run["simulated"]:
        sys.exit(f"{folder} comes from the simulated GPU, whose times are made up and are never stored")
    device, rows = (run["checks"].get(check, {}).get("rows") for check in ("device", "passes"))
    if not device or not rows:
        sys.exit(f"{folder} holds no pass benchmarks: see its log.txt")
    for name in {row["pass"] for row in rows} & set(names):
        times = series_of(rows, name, "s", device[0]["card"], device[0]["torch"])
        results.setdefault(name, PassResults()).gpu = times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("passes", nargs="*", metavar="PASS", help="default: all of them")
    parser.add_argument("--gpu", type=Path, metavar="FOLDER", help="only add the GPU times in this folder")
    parser.add_argument(
        "--count-into", type=Path, help=argparse.SUPPRESS
    )  # the part run on the simulated GPU
    args = parser.parse_args()
    names = [each.name for each in select_passes(args.passes or None)]
    if args.count_into:
        args.count_into.write_text(json.dumps(launch_counts(names)))
        return
    results = {each.name: load()[each.name] for each in select_passes() if each.name in load()}
    if args.gpu:
        add_gpu_times(results, names, args.gpu)
    else:
        measure(results, names)
    FILE.write_bytes(
        msgspec.json.format(msgspec.json.encode(results, order="deterministic"), indent=1) + b"\n"
    )


if __name__ == "__main__":
    steady_process()
    main()
