"""Emits the native op for a hand-written formula."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from torchtidy.fx.base import NotFaster
from torchtidy.fx.emitting import cast, expand, private, reshape
from torchtidy.graph.families import TEMPLATES
from torchtidy.graph.ops import Op, Value
from torchtidy.graph.regions import kind

from .attention import Attention
from .emit_attention import emit_attention
from .formulas import Activation, Formula, HandWritten, Norm
from .softmaxes import LogSoftmax, reader_that_hides_infinities

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor


# On a CPU `rms_norm` runs much the same small ops. Up to this size it saves calling them from Python.
_FEW_ELEMENTS = 4096
_SAVE_THEIR_INPUT = frozenset(
    {"pow", "square", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "erf"}
)


def fuse(kernel: HandWritten, edit: Editor) -> None:
    edit.inexact()
    if kernel.differs:
        edit.may_differ(
            kernel.differs if edit.by_hand else f"the results would not be close: {kernel.differs}"
        )
    for op in () if edit.by_hand else kernel.borrowers:
        _lend_a_stand_in(op, edit)
    edit.before(kernel.ops[-1])
    if isinstance(kernel, Attention):
        result = emit_attention(kernel, edit)
    elif isinstance(kernel, LogSoftmax):
        result = _emit_log_softmax(kernel, edit)
    else:
        assert isinstance(kernel, Formula)
        result = _emit_formula(kernel, edit)
    for op in (*kernel.ops, *kernel.idle):
        if op.writes or op.random or op in kernel.idle:
            edit.erase(op)
    edit.replace(kernel.result, cast(edit, result, kernel.result.dtype))


def _lend_a_stand_in(op: Op, edit: Editor) -> None:
    """Let an op take its shape and dtype from a tensor that costs nothing."""
    name, lent = list(op.args.items())[TEMPLATES[op.name]]
    edit.before(op)
    stand_in = expand(edit, edit.call("zeros", [], dtype=lent.dtype, device=lent.device), lent.shape)
    edit.replace(op.output, edit.repeat(op, **{name: stand_in})[0])


def _emit_log_softmax(kernel: LogSoftmax, edit: Editor) -> Value:
    softmax = kernel.softmax
    dtype = softmax.last.output.dtype
    if kernel.can_underflow and softmax.source.device == "cpu" and not edit.by_hand:
        from .runtime import checked_log_softmax

        (result,) = edit.function(partial(checked_log_softmax, dim=softmax.dim, dtype=dtype), softmax.source)
    else:
        if kernel.can_underflow and (reader := reader_that_hides_infinities(kernel.result)):
            edit.may_differ(
                f"a tiny probability gives -inf, unlike in `log_softmax`, and `{reader.name}` sees that"
            )
        wider = None if dtype == softmax.source.dtype else dtype
        result = edit.call("log_softmax", softmax.source, softmax.dim, wider)
    for op in kernel.rearranging:
        (result,) = edit.repeat(op, self=result)
    edit.note("log_softmax")
    # Unlike log, it saves its result for backward.
    is_changed = any(alias.escapes for alias in edit.graph.aliases(kernel.result))
    if result.requires_grad and (is_changed or edit.graph.writers(kernel.result, kernel.ops[-1])):
        return edit.call("clone", result)
    return result


def _emit_formula(formula: Formula, edit: Editor) -> Value:
    source = formula.source
    if formula.result.requires_grad:
        was_saved = any(_saves(op, source) for op in formula.ops)
        source = source if was_saved else private(edit, source, since=formula.ops[-1], from_caller=True)
    if isinstance(formula, Norm):
        result = _emit_norm(formula, source, edit)
    else:
        assert isinstance(formula, Activation)
        name, _, approximate = formula.function.partition("_")
        result = edit.call(name, source, **({"approximate": approximate} if approximate else {}))
        result = result if formula.gain == 1 else edit.call("mul.Scalar", result, formula.gain)
        edit.note(formula.function)
    for factor in formula.factors:
        result = edit.call("mul", result, factor)
    return result


def _saves(op: Op, source: Value) -> bool:
    """Whether backward needed the source as it was, so that the program cannot be changing it."""
    if source not in op.inputs or not op.output.requires_grad:
        return False
    if kind(op) in ("mul", "div"):
        return len(op.inputs) == 2 and all(value.requires_grad for value in op.inputs)
    return kind(op) in _SAVE_THEIR_INPUT


def _emit_norm(norm: Norm, source: Value, edit: Editor) -> Value:
    weight, bias = (None if v is None else reshape(edit, v, norm.shape) for v in (norm.weight, norm.bias))
    source = cast(edit, source, norm.result.dtype)
    edit.note(norm.function)
    if norm.function == "rms_norm":
        if source.device == "cpu" and edit.graph.hint(source.numel) > _FEW_ELEMENTS and not edit.by_hand:
            if {"pow", "rsqrt"} <= set(map(kind, norm.ops)):
                raise NotFaster("on a CPU rms_norm runs these very ops")
            edit.require_faster()
        return edit.call("rms_norm", source, norm.shape, weight, norm.eps)
    if norm.gain != 1:
        weight = edit.call("new_ones", source, norm.shape) if weight is None else weight
        weight = edit.call("mul.Scalar", weight, norm.gain)
    if norm.is_trailing:
        return edit.call("layer_norm", source, norm.shape, weight, bias, norm.eps)
    edit.require_faster()
    moved = edit.call("layer_norm", edit.call("movedim", source, 1, -1), norm.shape, weight, bias, norm.eps)
    return edit.call("movedim", moved, -1, 1)
