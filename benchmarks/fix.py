"""What `torchtidy fix` recovers of the hand-written fix, and whether the speedup that it claims is true.

    python -m benchmarks.fix [NAME ...]
    python -m benchmarks.fix --libraries [NAME ...]    # each package copied in as the user's own code

The original, the patched copy and the hand fix are then timed in turns, apart from `compare`.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.cases import Case, cases, installed
from benchmarks.harness import interleaved, print_table, steady_process
from benchmarks.programs import workloads

DRIVER = "from program import build\n\nstep = build(False)\nfor _ in range(1_000_000):\n    step()\n"
SETTINGS = (None, "single-tensor-optimizer", "sync-dataloader")


def make_project(case, folder):
    folder.mkdir()
    shutil.copy(case.path, folder / "program.py")
    (folder / "train.py").write_text(DRIVER)
    if isinstance(case, Case):
        for release in installed(case.slow_requirements):
            shutil.copytree(release, folder, dirs_exist_ok=True)
        for package in {file.partition("/")[0] for file in case.files}:
            if not (folder / package).exists() and (spec := find_spec(package)) and package != "torch":
                shutil.copytree(spec.submodule_search_locations[0], folder / package)


def built_in(folder):
    sys.path.insert(0, str(folder))
    return runpy.run_path(str(folder / "program.py"))["build"](False)


def serve(build, pipe):
    step = build()
    while pipe.recv():
        step()
        pipe.send(None)


def speedups(*builds):
    """Over the first. Each has a process of its own, since one can hold only one release of a library."""
    pipes = [multiprocessing.Pipe() for _ in builds]
    fork = multiprocessing.get_context("fork")
    servers = [fork.Process(target=serve, args=(it, far)) for it, (_, far) in zip(builds, pipes, strict=True)]
    for server, (_, far) in zip(servers, pipes, strict=True):
        server.start()
        far.close()
    try:
        first, *others = interleaved([lambda near=near: near.send(True) or near.recv() for near, _ in pipes])
    finally:
        for server in servers:
            server.kill()
    return [median(slow / fast for slow, fast in zip(first, times, strict=True)) for times in others]


def measure(case, folder, budget_s):
    make_project(case, folder / "before")
    shutil.copytree(folder / "before", folder / "after")
    command = ["fix", "--apply", "--budget", str(budget_s), "-o", "../fix.json", "train.py"]
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "torchtidy", *command], cwd=folder / "after", stdout=sys.stderr, check=True
    )
    took_s = time.perf_counter() - began
    fix = json.loads((folder / "fix.json").read_text())["fix"]
    row = {"took_s": took_s, "fix": fix, "kept": [it for it in fix["changes"] if it["kept"]]}
    if row["kept"]:
        builds = [partial(built_in, folder / name) for name in ("before", "after")]
        row["measured"], row["by_hand"] = speedups(*builds, partial(case.build, True))
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--libraries", action="store_true")
    parser.add_argument("--budget", type=float, default=300)
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    chosen = (
        [workloads()[name] for name in args.names or workloads()]
        if not args.libraries
        else cases("libraries", names=args.names)
    )
    rows, slow = {}, []
    for case in chosen:
        slow += [case.name] * bool(case.speedup if args.libraries else case.pattern)
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows[case.name] = measure(case, Path(folder), args.budget)
            except (subprocess.CalledProcessError, EOFError) as error:
                print(f"{case.name} failed: {error!r}", file=sys.stderr)
    report(rows, slow)


def report(rows, slow):
    def cells(row):
        figures = [row["fix"]["speedup"], row["measured"], row["by_hand"]] if row["kept"] else [None] * 3
        kept = ", ".join(change["pattern"] or change["title"] for change in row["kept"])
        return [
            kept,
            *(f"{it:.2f}x" if it else "" for it in figures),
            row["fix"]["numbers"],
            f"{row['took_s']:.0f} s",
        ]

    print_table(
        [[name, *cells(row)] for name, row in rows.items()],
        ["program", "kept", "claimed", "measured", "by hand", "numbers", "took"],
    )
    patched = [row for row in rows.values() if row["kept"]]
    plain = [
        rows[name]
        for name in slow
        if name in rows and rows[name]["kept"] and "torchtidy" not in rows[name]["fix"]["patch"]
    ]
    recovered = [(1 - 1 / row["measured"]) / (1 - 1 / row["by_hand"]) for row in plain if row["by_hand"] > 1]
    errors = [abs(row["fix"]["speedup"] / row["measured"] - 1) for row in patched]
    edited = [
        name
        for name, row in rows.items()
        if name not in slow and any(it["pattern"] not in SETTINGS for it in row["kept"])
    ]
    print(f"Slow programs with a patch in plain PyTorch: {len(plain)} of {len(slow)} (target: 75%)")
    print(f"Median share of the hand fix's saving: {median(recovered or [0]):.0%} (target: 90%)")
    print(f"Kept patches that measure slower: {sum(row['measured'] < 1 for row in patched)} (target: 0)")
    print(f"Clean programs whose model code was edited: {len(edited)} (target: 0)")
    print(f"Median error of the claimed speedup: {median(errors or [float('nan')]):.0%} (target: 10%)")
    print(f"Median time: {median(row['took_s'] for row in rows.values()):.0f} s (target: under 60 s)")


if __name__ == "__main__":
    steady_process()
    main()
