"""Kineto traces, written by playing a host and a device against each other. Times are microseconds.

    job = TraceBuilder()
    for _ in job.steps(3):
        job.python(200)
        job.op("aten::mm", kernel="ampere_sgemm_128x64_nn", device_us=500, shapes=[[64, 64], [64, 64]])
        with job.span("Optimizer.step#SGD.step"):
            job.op("aten::add_", kernel="add", device_us=2)
        job.item()
    job.trace()

The host has one clock, which every call moves on. Device work starts once it is launched and its stream is
free, and a sync waits for it, so a slow program and its fixed twin differ by what the fix really saves.
"""

import gzip
import json
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

A100 = {"name": "NVIDIA A100-SXM4-80GB", "computeMajor": 8, "computeMinor": 0, "warpSize": 32}
V100 = {"name": "Tesla V100-SXM2-32GB", "computeMajor": 7, "computeMinor": 0, "warpSize": 32}
P100 = {"name": "Tesla P100-PCIE-16GB", "computeMajor": 6, "computeMinor": 0, "warpSize": 32}
H100 = {"name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "computeMinor": 0, "warpSize": 32}
B200 = {"name": "NVIDIA B200", "computeMajor": 10, "computeMinor": 0, "warpSize": 32}
RTX4090 = {"name": "NVIDIA GeForce RTX 4090", "computeMajor": 8, "computeMinor": 9, "warpSize": 32}
RTX2080 = {"name": "NVIDIA GeForce RTX 2080 Ti", "computeMajor": 7, "computeMinor": 5, "warpSize": 32}
MI300 = {"name": "AMD Instinct MI300X", "computeMajor": 9, "computeMinor": 4, "warpSize": 64}

MAIN_STREAM = 7
LAUNCH_US = 5
HOST_PID = 4000
ORIGIN_US = 1_000_000


class TraceBuilder:
    def __init__(self, gpu=A100, *, rank=None, world_size=None):
        """`gpu=None` makes a CPU run."""
        self.gpu = gpu
        self.now = 0.0
        self.events = []
        self.header = {"schemaVersion": 1}
        if gpu is not None:
            self.header["deviceProperties"] = [{"id": index, **gpu} for index in range(2)]
        if rank is not None:
            self.header["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": world_size}
        self._api = "hip" if gpu and gpu.get("warpSize") == 64 else "cuda"
        self._thread = 1
        self._free_at = defaultdict(float)  # by (device, stream)
        self._correlation = 0
        self._step = 0

    # The host

    @property
    def now(self):
        return self._now

    @now.setter
    def now(self, us):
        # In whole nanoseconds, as the file has it, so that rounding cannot make neighbours overlap.
        self._now = round(us, 3)

    def python(self, us):
        """Time in no op."""
        self.now += us

    @contextmanager
    def span(self, name, *, shapes=None, dtypes=None, concrete=None, category=None, args=None):
        """An op or annotation around whatever the block does. Tensors are float32 unless `dtypes` says."""
        is_op = "::" in name or name == "record_param_comms"
        args = dict(args or {})
        if shapes is not None:
            args["Input Dims"] = shapes
            args["Input type"] = dtypes or ["float"] * len(shapes)
        if concrete is not None:
            args["Concrete Inputs"] = concrete
        event = self._host_event(category or ("cpu_op" if is_op else "user_annotation"), name, args)
        start = self.now
        self.now += 0.25
        yield event
        self.now += 0.25
        event["dur"] = round(self.now - start, 3)

    @contextmanager
    def spans(self, *names):
        """Each name nested in the one before."""
        with ExitStack() as stack:
            yield [stack.enter_context(self.span(name)) for name in names]

    def op(self, name, host_us=5, *, kernel=None, device_us=10, stream=MAIN_STREAM, device=0, **details):
        """An op that works for `host_us` and then, given a `kernel`, launches it."""
        with self.span(name, **details):
            self.python(host_us)
            if kernel is not None:
                self.launch(kernel, device_us, stream=stream, device=device)

    def step(self):
        self._step += 1
        return self.span(f"ProfilerStep#{self._step}")

    def steps(self, count):
        """Loop over this to make each pass a profiler step."""
        for index in range(count):
            with self.step():
                yield index

    def frame(self, file, line, function):
        """A Python frame around the block, as `with_stack=True` records it."""
        return self.span(f"{file}({line}): {function}", category="python_function")

    @contextmanager
    def thread(self, tid):
        """Run the block on another thread while this one waits, as backward does on a GPU."""
        previous, self._thread = self._thread, tid
        yield
        self._thread = previous

    def backward(self, node, sequence=1):
        """The span of one autograd node, which belongs to the op whose args have this `Sequence number`."""
        args = {"Sequence number": sequence, "Fwd thread id": 1}
        return self.span(f"autograd::engine::evaluate_function: {node}", args=args)

    def call(self, name, us=LAUNCH_US):
        """A runtime call, named without its `cuda` or `hip`: `call("Malloc", 300)`."""
        self._correlation += 1
        event = self._host_event("cuda_runtime", self._api + name, {"correlation": self._correlation})
        event["dur"] = round(us, 3)
        self.now += us
        return event

    # The device

    def launch(self, kernel, us, *, stream=MAIN_STREAM, device=0, args=None):
        self.call("LaunchKernel")
        return self._enqueue("kernel", kernel, us, stream, device, args)

    def graph_launch(self, kernels):
        """One call that replays `(name, us)` pairs."""
        self.call("GraphLaunch")
        for kernel, us in kernels:
            self._enqueue("kernel", kernel, us)

    def memcpy(self, route, us, *, nbytes=4, blocking=True, stream=MAIN_STREAM):
        """A copy such as "HtoD (Pageable -> Device)". A blocking one holds the host until it is done."""
        start = self.now
        call = self.call("MemcpyWithStream" if blocking and self._api == "hip" else "MemcpyAsync")
        self._enqueue("gpu_memcpy", f"Memcpy {route}", us, stream, args={"bytes": nbytes})
        if not blocking:
            return
        if self._api == "hip" or "Pageable" in route:
            self.now = self._free_at[0, stream]
            call["dur"] = round(self.now - start, 3)
        if self._api == "cuda":
            self.call("StreamSynchronize", self._free_at[0, stream] - self.now + LAUNCH_US)

    def synchronize(self, call="DeviceSynchronize"):
        self.call(call, max([self.now, *self._free_at.values()]) - self.now + LAUNCH_US)

    def wait_stream(self, stream, on):
        """Make `stream` wait for what is queued `on` another, without holding the host."""
        self.call("StreamWaitEvent", 1)
        self._free_at[0, stream] = max(self._free_at[0, stream], self._free_at[0, on])

    # Whole idioms

    def item(self):
        """`tensor.item()` on the device."""
        with self.spans("aten::item", "aten::_local_scalar_dense"):
            self.memcpy("DtoD (Device -> Device)" if self._api == "hip" else "DtoH (Device -> Pinned)", 2)

    def to(self, route, us, *, shape=None, **copy):
        """`tensor.to(device)` or `tensor.cpu()`."""
        shapes = None if shape is None else [shape]
        with (
            self.span("aten::to", shapes=shapes),
            self.span("aten::_to_copy", shapes=shapes),
            self.span("aten::copy_", shapes=shapes and shapes * 2),
        ):
            self.memcpy(route, us, **copy)

    def all_reduce(self, us, *, elements=1_000_000, wait=True, stream=20):
        """An NCCL all-reduce of what is queued so far. With `wait`, later kernels wait for it."""
        args = {"Collective name": "allreduce", "In msg nelems": elements, "Group size": 2}
        with (
            self.span("c10d::allreduce_"),
            self.span("record_param_comms", args=args),
            self.span("nccl:all_reduce", shapes=[[elements]]),
        ):
            self.wait_stream(stream, on=MAIN_STREAM)
            self.launch("ncclDevKernel_AllReduce_Sum_f32_RING_LL", us, stream=stream, args=args)
        if wait:
            self.wait_stream(MAIN_STREAM, on=stream)

    # Output

    def to_dict(self):
        return {**self.header, "traceEvents": self.events}

    def save(self, path):
        data = json.dumps(self.to_dict()).encode()
        Path(path).write_bytes(gzip.compress(data) if str(path).endswith(".gz") else data)
        return path

    def trace(self):
        from torchtidy.trace.reader import read_trace

        with tempfile.TemporaryDirectory() as folder:
            return read_trace(self.save(Path(folder) / "built.json"))

    def run(self):
        from torchtidy.model.run import Run

        return Run(self.trace())

    def _host_event(self, category, name, args):
        return self._add(category, name, HOST_PID, self._thread, self.now, 0, args)

    def _enqueue(self, category, name, us, stream=MAIN_STREAM, device=0, args=None):
        start, us = max(self.now, self._free_at[device, stream]), round(us, 3)
        self._free_at[device, stream] = start + us
        args = {"device": device, "stream": stream, "correlation": self._correlation, **(args or {})}
        return self._add(category, name, device, stream, start, us, args)

    def _add(self, category, name, pid, tid, start, us, args):
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "args": args}
        event.update(ts=round(ORIGIN_US + start, 3), dur=us)
        self.events.append(event)
        return event
