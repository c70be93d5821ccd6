"""The device's busy and idle time, beside those of Holistic Trace Analysis (HTA) on the same windows.

    python -m benchmarks.timeline [TRACE]... [--traces DIR] [--hta-python PYTHON]

The window is HTA's: from its first device event to its last. The last column tests the reasons given for a
difference. It is what remains once we round and drop events as HTA does, and HTA counts only real work.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from torchtidy.trace.intervals import Intervals
from torchtidy.trace.reader import read_trace
from torchtidy.trace.timeline import Timeline

_US = 1000


def compare(path: Path, hta: dict[str, Any]) -> dict[str, str]:
    row = {"Trace": path.name.removesuffix(".gz").removesuffix(".json")}
    if "error" in hta:
        return row | {"Why": f"HTA raises {hta['error']}"}
    trace = read_trace(path)
    device = trace.device
    window = Intervals.union([hta["start"] * _US], [(hta["start"] + hta["window"]) * _US])
    busy, hta_busy = (Timeline(trace).busy & window).total / _US, hta["window"] - hta["idle"]

    # With several steps, HTA keeps only what a recorded call launched.
    kept = (device.launch >= 0) | (len(trace.steps) < 2)
    rounded = Intervals.union(-(-device.start[kept] // _US), device.end[kept] // _US)
    reasons = {
        "rounding": np.any(device.start % _US),
        "no launch": not kept.all(),
        **dict.fromkeys(hta["other_categories"], hta["work"] != hta_busy),
    }
    return row | {
        "Window (ms)": f"{hta['window'] / 1e3:.3f}",
        "Busy": f"{busy / 1e3:.3f}",
        "HTA busy": f"{hta_busy / 1e3:.3f}",
        "Idle": f"{(hta['window'] - busy) / 1e3:.3f}",
        "HTA idle": f"{hta['idle'] / 1e3:.3f}",
        "Why": ", ".join(reason for reason, applies in reasons.items() if applies),
        "Unexplained (us, target 0)": str(rounded.total - hta["work"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TRACE", help="parts of file names; default: all")
    parser.add_argument(
        "--traces", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "traces"
    )
    parser.add_argument(
        "--hta-python", default=sys.executable, help="a Python that has HolisticTraceAnalysis"
    )
    options = parser.parse_args()
    paths = sorted(options.traces.resolve().glob("*.json.gz"))
    paths = [path for path in paths if any(name in path.name for name in options.names or [""])]
    if not paths:
        parser.error(f"no such .json.gz trace in {options.traces}")
    command = [options.hta_python, Path(__file__).with_name("timeline_hta.py"), *paths]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        parser.error(f"HTA did not run (see --hta-python): {done.stderr.strip().splitlines()[-1]}")
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    rows = [compare(path, result) for path, result in zip(paths, results, strict=True)]
    print(tabulate(sorted(rows, key=len, reverse=True), "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
