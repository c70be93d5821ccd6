"""A profiler that is the user's own. It can export only once, and that export must stay theirs."""

import json
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchtidy.capture.quiet import filtered_stderr
from torchtidy.errors import TorchtidyError
from torchtidy.trace.reader import read_trace
from torchtidy.trace.trace import Trace

_DEVICE_CATEGORIES = {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}


def is_collecting(profiler: torch.profiler.profile) -> bool:
    """Whether it has begun to warm up or to record, and has not stopped."""
    session = vars(profiler).get("profiler")
    return session is not None and session.kineto_results is None


def trace_of(profiler: torch.profiler.profile) -> Trace:
    session: Any = profiler.profiler
    if session is None:
        raise TorchtidyError(
            "this profiler has recorded nothing: it never started, or its schedule is waiting"
        )
    if is_collecting(profiler):
        raise TorchtidyError("this profiler is still recording: analyze it after its `with` block")
    if not isinstance(session.export_chrome_trace, _KeptExport):
        kept = _KeptExport()
        try:
            with filtered_stderr():
                profiler.export_chrome_trace(str(kept.path))
        except RuntimeError:  # the user has exported it
            kept.path.write_text(json.dumps(_document(session.kineto_results)))
        session.export_chrome_trace = kept
    trace = read_trace(session.export_chrome_trace.path)
    trace.source = "torch.profiler.profile()"
    return trace


class _KeptExport:
    """Stands in for the export that we used up."""

    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="torchtidy-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.path = Path(folder, "trace.json")

    def __call__(self, path: str, *args: Any, **kwargs: Any) -> None:
        shutil.copyfile(self.path, path)


def _document(results: Any) -> dict[str, Any]:
    """The trace, made again from the events that the profiler still holds."""
    base_ns = results.trace_start_ns()
    return {
        "schemaVersion": 1,
        "baseTimeNanoseconds": base_ns,
        "deviceProperties": _devices(),
        "traceEvents": [_record(event, base_ns) for event in results.events()],
    }


def _devices() -> list[dict[str, Any]]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [
        {
            "id": index,
            "name": device.name,
            "computeMajor": device.major,
            "computeMinor": device.minor,
            "warpSize": device.warp_size,
            "numSms": device.multi_processor_count,
        }
        for index, device in enumerate(map(torch.cuda.get_device_properties, range(count)))
    ]


def _record(event: Any, base_ns: int) -> dict[str, Any]:
    category = _category(event)
    args: dict[str, Any] = {}
    if category in ("cpu_op", "user_annotation"):
        args = {"External id": event.correlation_id(), **_inputs(event)}
        if event.sequence_nr() >= 0:
            args |= {"Sequence number": event.sequence_nr(), "Fwd thread id": event.fwd_thread_id()}
    elif category != "python_function":
        args = {"correlation": event.correlation_id(), "External id": event.linked_correlation_id()}
        if event.device_type().name != "CPU":
            args |= {"device": event.device_index(), "stream": event.device_resource_id()}
        with suppress(AttributeError, ValueError):
            args |= json.loads(f"{{{event.metadata_json()}}}")
    return {
        "ph": "X",
        "cat": category,
        "name": event.name(),
        "pid": event.device_index(),
        "tid": event.device_resource_id(),
        "ts": (event.start_ns() - base_ns) / 1e3,
        "dur": event.duration_ns() / 1e3,
        "args": args,
    }


def _inputs(event: Any) -> dict[str, Any]:
    if not event.dtypes():
        return {}
    is_structured = hasattr(event, "structured_input_shapes")  # with the shapes within lists of tensors
    return {
        "Input Dims": event.structured_input_shapes() if is_structured else event.shapes(),
        "Input Strides": event.structured_input_strides() if is_structured else [],
        "Input type": event.dtypes(),
        "Concrete Inputs": ["" if value is None else str(value) for value in event.concrete_inputs()],
    }


def _category(event: Any) -> str:
    if hasattr(event, "activity_type"):
        return str(event.activity_type())
    # Older releases of torch do not say.
    if event.device_type().name != "CPU":
        annotation = event.is_user_annotation()
        return "gpu_user_annotation" if annotation else _DEVICE_CATEGORIES.get(event.name()[:6], "kernel")
    if event.is_user_annotation():
        return "user_annotation"
    if event.correlation_id() == 0:
        return "python_function"
    return "cuda_runtime" if event.name().startswith(("cu", "hip")) and "::" not in event.name() else "cpu_op"
