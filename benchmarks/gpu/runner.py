"""Runs checks one after another, within a deadline, whatever becomes of each."""

import json
import os
import signal
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tabulate import tabulate

from tests import simulated_gpu

SIMULATED = "SIMULATED GPU: the times below are made up, and no value was checked."


def run_checks(command: Sequence[str], shares: Mapping[str, float], seconds: float, out: Path) -> bool:
    """Whether all passed. `command NAME FOLDER` runs one, and leaves `rows.jsonl` and its traces there.

    The files in `out` are brought up to date after each check, so an interrupted run keeps what it has.
    """
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"simulated": simulated_gpu.is_active(), "checks": {}}
    (out / "log.txt").write_text(f"{SIMULATED}\n" * results["simulated"])
    with zipfile.ZipFile(out / "traces.zip", "w") as archive:
        if results["simulated"]:
            archive.writestr("SIMULATED.txt", SIMULATED)
            print(SIMULATED)
    end, still_owed = time.monotonic() + seconds, seconds
    for name, share in shares.items():
        owed = seconds * share / sum(shares.values())
        still_owed -= owed
        # A check may overrun, as the first do on a cold disk, but the later ones keep half of their time.
        deadline = min(time.monotonic() + 3 * owed, end - still_owed / 2)
        with tempfile.TemporaryDirectory() as scratch:
            result = results["checks"][name] = _run([*command, name, scratch], Path(scratch), deadline, out)
            with zipfile.ZipFile(out / "traces.zip", "a", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
                for trace in sorted(Path(scratch).glob("*.json")):
                    archive.write(trace, f"{name}/{trace.name}")
        print(f"{name}: {result['status']} ({result['seconds']} s)", flush=True)
        (out / "results.json").write_text(json.dumps(results, indent=1))
        (out / "summary.md").write_text(_summary(results), encoding="utf-8")
    print(f"Figures, log and traces are in {out}. Begin with summary.md.")
    return all(result["status"] == "passed" for result in results["checks"].values())


def _run(command: Sequence[str], scratch: Path, deadline: float, out: Path) -> dict[str, Any]:
    started = time.monotonic()
    with (out / "log.txt").open("a") as log:
        print(f"\n==== {command[-2]}", file=log, flush=True)
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "failed" if process.wait(deadline - started) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):  # its workers too, or they would keep the card
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    written = scratch / "rows.jsonl"
    rows = [json.loads(line) for line in written.read_text().splitlines()] if written.exists() else []
    if status == "passed" and (not rows or any(row.get("problems") for row in rows)):
        status = "failed"
    return {"status": status, "seconds": round(time.monotonic() - started), "rows": rows}


def _summary(results: Mapping[str, Any]) -> str:
    blocks = ["# GPU checks"]
    for name, result in results["checks"].items():
        label = " on the simulated GPU" * results["simulated"]
        blocks.append(f"## {name}: {result['status']}{label} ({result['seconds']} s)")
        rows = [{key: _cell(value) for key, value in row.items()} for row in result["rows"]]
        blocks.append(
            tabulate(rows, "keys", "github", floatfmt=".3g") if rows else "No figures: see log.txt."
        )
    if results["simulated"]:
        blocks.insert(1, f"**{SIMULATED}**")
    return "\n\n".join(blocks) + "\n"


def _cell(value: Any) -> Any:
    return "; ".join(map(str, value)) if isinstance(value, list) else value
