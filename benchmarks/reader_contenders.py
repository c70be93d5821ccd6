"""Times one way of loading one trace in a process of its own, and prints the figures as JSON.

It runs by its path and needs only the contender's own packages, so HTA can live in another environment.
"""

import gc
import gzip
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Load = Callable[[str], object]


def text_of(path: str) -> bytes:
    with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
        return file.read()


def json_loads() -> Load:
    return lambda path: json.loads(text_of(path))


def typed_msgspec() -> Load:
    import msgspec

    class Event(msgspec.Struct, gc=False):
        ph: str = ""
        cat: str = ""
        name: str = ""
        pid: int | str = 0
        tid: int | str = 0
        ts: float = 0.0
        dur: float = 0.0
        args: dict[str, Any] | None = None

    class File(msgspec.Struct, rename="camel"):
        trace_events: list[Event]

    return lambda path: msgspec.json.decode(text_of(path), type=File)


def hta() -> Load:
    from hta.common.trace import Trace  # type: ignore[import-not-found]

    def load(path: str) -> object:
        trace = Trace({0: os.path.abspath(path)}, os.path.dirname(path))
        trace.load_traces(use_multiprocessing=False, use_memory_profiling=False)
        return trace

    return load


def read() -> Load:
    from torchtidy.trace.reader import read_trace

    return read_trace


def analyze() -> Load:
    from torchtidy.pipeline.flow import analyze
    from torchtidy.rules.discovery import patterns

    patterns()  # importing is not timed for any contender
    return analyze


def peak_bytes() -> int:
    """On Linux, `ru_maxrss` starts from the parent's size, so the kernel's own mark is read instead."""
    if os.path.exists("/proc/self/status"):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(contender: str, path: str, repeats: str) -> None:
    load = {each.__name__: each for each in (json_loads, typed_msgspec, hta, read, analyze)}[contender]()
    gc.disable()
    seconds, peaks = [], []
    for _ in range(int(repeats)):
        start = time.process_time()
        result = load(path)
        seconds.append(time.process_time() - start)
        peaks.append(peak_bytes())
        del result
        gc.collect()
    print(json.dumps({"seconds": min(seconds), "peak_bytes": peaks[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
