"""Ops that run for one tensor after another, against each op called once on all of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchtidy import compat
from torchtidy.estimate.subgraph import Subgraph
from torchtidy.fx.calls import call_for
from torchtidy.graph.ops import Graph, Op, UnknownNumber, Value
from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import CannotReplay

from .parameter_loops import iterations


def as_recorded(ops: Sequence[Op], graph: Graph) -> Callable[[], object]:
    # Any other factor, applied in place call after call, would end in denormal numbers, which are slow.
    ones = {given: 1.0 for op in ops for given in op.args.values() if isinstance(given, UnknownNumber)}
    return Subgraph(ops, graph, ones).callable()


def as_foreach(ops: Sequence[Op]) -> Callable[[], None]:
    alike = defaultdict(list)
    for body in iterations(list(ops)):
        alike[tuple((op.name, op.overload) for op in body)].append(body)
    programs = [_ListProgram(bodies) for bodies in alike.values()]

    def call() -> None:
        with torch.no_grad():
            for program in programs:
                program.run()

    return call


class _Slot:
    """In place of a tensor argument: that tensor of every iteration."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors


class _ListProgram:
    """Iterations that run the same ops, with a list wherever they have a tensor."""

    def __init__(self, bodies: list[list[Op]]) -> None:
        self._slots: dict[Value, _Slot] = {}
        self._steps = [self._step(column) for column in zip(*bodies, strict=True)]
        self._count = len(bodies)

    def run(self) -> None:
        for together, alone, positional, keywords, result in self._steps:
            if together is not None:
                lists = [given.tensors if isinstance(given, _Slot) else given for given in positional]
                made = together(*lists, **keywords)
                result.tensors = lists[0] if made is None else made
            else:
                result.tensors = [
                    alone(
                        *(given.tensors[at] if isinstance(given, _Slot) else given for given in positional),
                        **keywords,
                    )
                    for at in range(self._count)
                ]

    def _step(self, column: Sequence[Op]) -> tuple[Any, ...]:
        op = column[0]
        args = {name: self._argument([each.args[name] for each in column]) for name in op.args}
        alone, positional, keywords = call_for(op.name, op.overload, args)
        together = compat.foreach(op.name)
        if not isinstance(positional[0], _Slot) or any(isinstance(each, _Slot) for each in keywords.values()):
            raise CannotReplay(f"{op.name} has no foreach form")
        if op.name in ("norm", "max") and len(op.args) > 2:
            together = None
        result = self._slots[op.output] = _Slot([])
        return together, alone, positional, keywords, result

    def _argument(self, column: list[Any]) -> Any:
        given = column[0]
        if isinstance(given, UnknownNumber):
            return 1.0
        if not isinstance(given, Value):
            return given
        if given not in self._slots:
            if not given.ndim:
                return 1.0
            self._slots[given] = _Slot([make_tensor(value) for value in column])
        return self._slots[given]
