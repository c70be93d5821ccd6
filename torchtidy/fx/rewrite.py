"""Runs the passes over one FX graph."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torchtidy import compat
from torchtidy.errors import TorchtidyError
from torchtidy.fx.base import Declined, Matched, NotFaster, Pass
from torchtidy.fx.deadline import seconds_left
from torchtidy.fx.editor import Editor
from torchtidy.fx.fallback import with_fallback
from torchtidy.fx.integers import integer_attributes, with_integers
from torchtidy.fx.lift import Lifted, lift
from torchtidy.fx.liveness import Edits
from torchtidy.fx.lower import lower
from torchtidy.fx.nodes import frames_of
from torchtidy.fx.registry import select_passes
from torchtidy.fx.substitution import Sharing
from torchtidy.graph.ops import Op, Value
from torchtidy.source.places import Site

_MAX_SWEEPS = 4  # over all passes, since one may uncover work for another
_MAX_ROUNDS = 12  # of one pass, for matches that overlap

FAULT = "a fault in torchtidy"


@dataclass(frozen=True)
class Entry:
    """One match of a pass: what was done, or why nothing was."""

    name: str
    detail: str
    file: str | None = None
    line: int | None = None
    not_faster: bool = False  # declined only because it would not gain

    def __str__(self) -> str:
        place = f" at {self.file}:{self.line}" if self.file else ""
        return f"{self.name}{place}: {self.detail}"


@dataclass
class Rewrite:
    """The outcome of `rewrite`. It serves wherever `torch.fx.passes` expects a `PassResult`."""

    graph_module: fx.GraphModule
    applied: list[Entry] = field(default_factory=list)
    declined: list[Entry] = field(default_factory=list)
    writes_inputs: bool = field(default=False, repr=False)

    @property
    def modified(self) -> bool:
        return bool(self.applied)

    def __iter__(self) -> Any:
        return iter((self.graph_module, self.modified))


def rewrite(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    exact: bool = False,
    disable: Iterable[str] = (),
    only: Iterable[str] | None = None,
    allow_random: bool = False,
) -> Rewrite:
    """Apply the passes to a graph from Dynamo, `symbolic_trace` or `make_fx`, which is left as it was.

    The rewrite holds for inputs like the examples, under the present grad and autocast state. Where the
    tracer keeps no guards, the resulting module checks that itself, and otherwise calls the original.
    `exact` keeps to rewrites that give the same bits, `disable` and `only` choose passes by name, and
    `allow_random` permits rewrites that change the random stream.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TorchtidyError(
            f"rewrite takes a torch.fx.GraphModule, not {type(gm).__name__}: "
            "use torchtidy.optimize for a module or a function"
        )
    if not isinstance(example_inputs, (list, tuple)):
        raise TorchtidyError(f"example_inputs must be a list or tuple, not {type(example_inputs).__name__}")
    chosen = select_passes(only, disable)
    with compat.without_callers_hooks():
        integers = {} if _is_guarded(gm) else integer_attributes(gm)
        result = _Rewriter(with_integers(gm, integers), example_inputs, exact, allow_random).run(chosen)
    if not result.modified:
        result.graph_module = gm
    elif not _is_guarded(gm):
        result.graph_module = with_fallback(result.graph_module, gm, example_inputs, result.writes_inputs)
    return result


def _is_guarded(gm: fx.GraphModule) -> bool:
    """Whether the graph is Dynamo's, or states with symbols which sizes it takes."""
    inputs = [node.meta for node in gm.graph.find_nodes(op="placeholder")]
    sizes = (size for meta in inputs for size in getattr(meta.get("val"), "shape", ()))
    return all("example_value" in meta for meta in inputs) or any(isinstance(s, torch.SymInt) for s in sizes)


class _Rewriter:
    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], exact: bool, allow_random: bool
    ) -> None:
        self._inputs = inputs
        self._exact, self._allow_random = exact, allow_random
        self._lifted = lift(module, inputs)
        self._applied: list[Entry] = []
        self._declined: dict[str, list[Entry]] = {}
        self._slower: dict[Any, NotFaster] = {}  # so that no match is timed twice

    def run(self, chosen: Sequence[Pass[Any]]) -> Rewrite:
        written = _writes_inputs(self._lifted)
        settled: dict[str, Lifted] = {}
        for each in [*chosen] * _MAX_SWEEPS:
            for _ in range(_MAX_ROUNDS):
                if settled.get(each.name) is self._lifted or seconds_left() < 0:
                    break
                settled[each.name] = self._lifted
                self._round(each)
        declined = [entry for entries in self._declined.values() for entry in entries]
        return Rewrite(self._lifted.module, self._applied, declined, written)

    def _round(self, each: Pass[Any]) -> None:
        """Apply the matches that do not interfere with one another. The next round finds the rest again."""
        lifted = self._lifted
        accepted = _Accepted()
        applied: list[Entry] = []
        declined = self._declined[each.name] = []
        try:
            for match in each.find(lifted.graph):
                if seconds_left() < 0:
                    break
                if accepted.overlaps(match.ops):
                    continue
                try:
                    if (detail := self._attempt(each, match, accepted)) is not None:
                        applied.append(_entry(lifted, each, match, detail))
                except Declined as reason:
                    declined.append(_entry(lifted, each, match, str(reason), isinstance(reason, NotFaster)))
            if applied:
                self._lifted = lift(lower(lifted, accepted.edits), self._inputs, like=lifted)
                self._applied += applied
        except Exception as error:  # the graph as it was is always a right answer
            if os.environ.get("TORCHTIDY_DEBUG"):
                raise
            declined.append(Entry(each.name, f"{FAULT}: {error!r}"))

    def _attempt(self, each: Pass[Any], match: Matched, accepted: "_Accepted") -> str | None:
        _require_uniform(self._lifted, match.ops)
        fingerprint = (each.name, *((op.name, *(value.shape for value in op.outputs)) for op in match.ops))
        if fingerprint in self._slower:
            raise self._slower[fingerprint]
        editor = Editor(self._lifted, match.ops, exact=self._exact, allow_random=self._allow_random)
        each.apply(match, editor)
        if accepted.conflicts_with(editor.edits):
            return None
        try:
            accepted.add(editor.edits, editor.finish(accepted.sharing))
        except NotFaster as reason:
            self._slower[fingerprint] = reason
            raise
        return "; ".join(editor.notes) or f"{len(match.ops)} ops became {len(editor.edits.needed())}"


class _Accepted:
    """The edits of one round. The graph does not show them yet, so a match that depends on them must wait."""

    def __init__(self) -> None:
        self.edits = Edits()
        self.sharing = Sharing()
        self._stale: set[Value] = set()  # replaced, erased, or with other strides
        self._read: set[Value] = set()
        self._written: set[int] = set()

    def overlaps(self, ops: Iterable[Op]) -> bool:
        return any(op in self.edits.erased or not self._stale.isdisjoint(op.outputs) for op in ops)

    def conflicts_with(self, edits: Edits) -> bool:
        read = _read_by(edits)
        changed = {*edits.replaced, *(value for op in edits.erased for value in op.outputs)}
        return (
            not self._stale.isdisjoint((*read, *changed))
            or not self._read.isdisjoint(changed)
            or any(value.storage in self._written for value in (*read, *changed))
        )

    def add(self, edits: Edits, sharing: Sharing) -> None:
        self.edits.absorb(edits)
        self.sharing.groups.update(sharing.groups)
        self._stale.update(edits.replaced, sharing.restrided, *(op.outputs for op in edits.erased))
        self._read.update(_read_by(edits))
        self._written.update(value.storage for op in (*edits.emitted, *edits.erased) for value in op.writes)


def _read_by(edits: Edits) -> set[Value]:
    return {*edits.replaced.values(), *(value for op in edits.emitted for value in op.inputs)}


def _require_uniform(lifted: Lifted, ops: Sequence[Op]) -> None:
    for op in ops:
        if op.opaque:
            raise Declined(f"{op.name.removeprefix('python::')} is not understood")
        if not all(value.is_plain for value in (*op.inputs, *op.outputs)):
            raise Declined("a tensor is sparse, nested, a subclass, or reshaped in place")
    if len({lifted.modes[op] for op in ops}) > 1:
        raise Declined("its ops run under different grad or autocast modes")


def _entry(lifted: Lifted, each: Pass[Any], match: Matched, detail: str, not_faster: bool = False) -> Entry:
    node = lifted.nodes[max(match.ops, key=lambda op: op.index)]
    file, line, _ = Site(frames_of(node)).statement or (None, None, None)
    return Entry(each.name, detail, file, line, not_faster)


def _writes_inputs(lifted: Lifted) -> bool:
    return any(lifted.graph.writers(value) for value in lifted.graph.inputs)
