"""Writes traces of any size, in Kineto's layout: ops, frames, runtime calls, kernels and flows."""

import json
from collections.abc import Iterator
from pathlib import Path

_ORIGIN_US = 4_000_000_000_000
_LAYER_US = 40
_KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{}Functor<float>, std::array<char*, 3ul> >"
)
_OPS = ("add", "mul", "relu", "sigmoid", "native_layer_norm", "_softmax")


def write_trace(
    path: Path,
    *,
    steps: int,
    layers: int = 500,
    loops: int = 1,
    iterations: int = 32,
    rank: int | None = None,
) -> int:
    """A step is `layers` ops, `loops` indexing loops and an all-reduce. Returns the event count."""
    header = {
        "schemaVersion": 1,
        "deviceProperties": [{"id": 0, "name": "NVIDIA A100", "computeMajor": 8, "warpSize": 32}],
        "distributedInfo": {"rank": rank or 0},
    }
    writer = _Writer()
    count = 0
    with path.open("w") as file:
        file.write(json.dumps(header, indent=2)[:-2] + ',\n  "traceEvents": [\n')
        for step in range(steps):
            events = list(writer.step(step, layers, loops, iterations))
            file.write(",\n".join(events) + ",\n")
            count += len(events)
        file.write(
            '  {"name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": "", "ts": 0}\n]}\n'
        )
    return count + 1


class _Writer:
    def __init__(self) -> None:
        self._now = _ORIGIN_US
        self._id = 0

    def step(self, number: int, layers: int, loops: int, iterations: int) -> Iterator[str]:
        start = self._now
        for layer in range(layers):
            yield self._span("python_function", f"model.py({layer % 50 + 1}): forward", 0, _LAYER_US - 1)
            yield from self._launch(_OPS[layer % len(_OPS)], [[32, 128 + layer % 64, 768]] * 2)
        for loop in range(loops):
            yield self._span(
                "python_function", f"loss.py({loop + 1}): loop_{loop}", 0, iterations * _LAYER_US
            )
            for index in range(iterations):
                inputs = _inputs([[iterations, 8 + loop], [], []], ["", "0", str(index)])
                yield self._span("cpu_op", "aten::select", 0.25, 0.5, inputs)
                yield from self._launch("add", [[8 + loop]] * 2)
        yield from self._launch("all_reduce", [[1 << 20]], kernel="ncclDevKernel_AllReduce_Sum_f32_RING_LL")
        yield self._span("user_annotation", f"ProfilerStep#{number}", start - self._now, self._now - start)

    def _launch(self, op: str, shapes: list[list[int]], kernel: str | None = None) -> Iterator[str]:
        self._id += 1
        ids = f'"External id": {self._id}, "correlation": {self._id}'
        on_device = f'{ids}, "device": 0, "stream": 7, "grid": [864, 1, 1], "block": [128, 1, 1], "queued": 0'
        yield self._span("cpu_op", f"aten::{op}", 1, 30, _inputs(shapes, [""] * len(shapes)))
        yield self._span("cpu_op", "aten::empty", 2, 3, _inputs([[]], [str(shapes[0])]))
        yield self._span("cuda_runtime", "cudaLaunchKernel", 10, 6, ids)
        yield self._span("kernel", kernel or _KERNEL.format(op), 18, 20, on_device, lane='"pid": 0, "tid": 7')
        for phase in "sf":
            yield (
                f'  {{\n    "ph": "{phase}", "id": {self._id}, "pid": 0, "tid": 7,\n'
                f'    "ts": {self._now + 10}.125, "cat": "ac2g", "name": "ac2g"\n  }}'
            )
        self._now += _LAYER_US

    def _span(
        self,
        category: str,
        name: str,
        after: float,
        length: float,
        args: str = "",
        lane: str = '"pid": 90, "tid": 90',
    ) -> str:
        return (
            f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", {lane},\n'
            f'    "ts": {self._now + after + 0.125:.3f}, "dur": {length:.3f},\n'
            f'    "args": {{\n      {args}\n    }}\n  }}'
        )


def _inputs(shapes: list[list[int]], concrete: list[str]) -> str:
    types = ["float" if shape else "Scalar" for shape in shapes]
    return json.dumps({"Concrete Inputs": concrete, "Input type": types, "Input Dims": shapes})[1:-1]
