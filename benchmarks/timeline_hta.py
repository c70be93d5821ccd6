"""Prints Holistic Trace Analysis's temporal breakdown of each trace, as one line of JSON.

It runs by its path and needs only HTA, which can therefore live in another environment.
"""

import json
import logging
import os
import sys
from typing import Any

from hta.analyzers.breakdown_analysis import BreakdownAnalysis  # type: ignore[import-not-found]
from hta.common.trace import Trace  # type: ignore[import-not-found]

_WORK = ["kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"]


def window_and_idle(trace: Any) -> tuple[int, int]:
    row = BreakdownAnalysis.get_temporal_breakdown(trace, visualize=False).iloc[0]
    return int(row["kernel_time(us)"]), int(row["idle_time(us)"])


def breakdown(path: str) -> dict[str, Any]:
    """In microseconds. The window runs from the first device event that HTA keeps to the last."""
    trace = Trace({0: path}, os.path.dirname(path))
    trace.load_traces(include_last_profiler_step=True, use_multiprocessing=False, use_memory_profiling=False)
    events = trace.get_trace(0)
    on_device = events[events["stream"] != -1]
    window, idle = window_and_idle(trace)

    categories = on_device["cat"].map(dict(enumerate(trace.symbol_table.get_sym_table()))).str.lower()
    # Rounding inwards can leave an event with a negative length.
    trace.traces[0] = on_device[categories.isin(_WORK) & (on_device["dur"] > 0)]
    work_window, work_idle = window_and_idle(trace)
    return {
        "start": int(on_device["ts"].min()) + int(trace.min_ts),
        "window": window,
        "idle": idle,
        "work": work_window - work_idle,
        "other_categories": sorted(set(categories) - set(_WORK)),
    }


if __name__ == "__main__":
    logging.disable()
    for name in sys.argv[1:]:
        try:
            result = breakdown(name)
        except Exception as error:
            result = {"error": type(error).__name__}
        print(json.dumps(result), flush=True)
