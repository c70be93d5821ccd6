"""The `fuse-native` pass."""

from __future__ import annotations

from collections.abc import Iterable
from math import pi, sqrt
from typing import TYPE_CHECKING, Any

from torchtidy.fx.base import Case, Declined, NotFaster, Pass
from torchtidy.fx.emitting import cast, expand, private, reshape
from torchtidy.graph.families import TEMPLATES
from torchtidy.graph.ops import Graph, Op, Value
from torchtidy.graph.regions import kind

from .attention import Attention
from .emit_attention import emit_attention
from .formulas import Activation, Formula, HandWritten, Norm
from .matcher import find_kernels
from .softmaxes import LogSoftmax

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor


# On a CPU `rms_norm` runs much the same small ops. Up to this size it saves calling them from Python.
_FEW_ELEMENTS = 4096
_SAVE_THEIR_INPUT = frozenset(
    {"pow", "square", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "erf"}
)


class FuseNative(Pass[HandWritten]):
    """Replaces a formula written in small ops with the native op that computes it.

    ## Rewrites

    Formulas are compared by algebra, so operand order, `pow` or products, `rsqrt` or a division, and `var` or
    a mean of squares are all alike.

    - Attention by `matmul`, `bmm` or `einsum`, with any scaling and masks, becomes
      `scaled_dot_product_attention`. A row whose keys are all hidden gives what it did: an even mix for a
      finite fill, and NaN for `-inf`.
    - Layer norm, also with an unbiased variance or over the channels, becomes `layer_norm`, and RMS norm
      `rms_norm`.
    - GELU in its tanh and erf forms becomes `gelu`, and SiLU `silu`.
    - `log(softmax(x))` and `x - logsumexp(x)` become `log_softmax`.

    A softmax may itself be written with `exp` and `sum`.

    ## Declines

    - The native op would not give close results: the formula runs in half precision, rounds its constants,
      adds `eps` after the square root, or keeps a log finite with an epsilon.
    - Attention drops weights out. On a CPU the native op is then slower. Elsewhere it draws other random
      numbers, so it needs `allow_random=True`.
    - On a CPU, attention's mask takes a gradient, or its values and keys differ in width: no kernel serves.
    - On other devices, attention in training adds a mask that may hide a whole row, where the fused backward
      differs. On a CPU each call checks its mask, and runs such a batch as written.
    - Attention, a layer norm over the channels, or on a CPU an RMS norm, measures no faster.
    """

    name = "fuse-native"
    order = 80  # after the batching passes, which cannot batch all that it emits
    safety = "close"

    def find(self, graph: Graph) -> Iterable[HandWritten]:
        return find_kernels(graph)

    def apply(self, match: HandWritten, edit: Editor) -> None:
        edit.inexact()
        if match.differs:
            raise Declined(f"the results would not be close: {match.differs}")
        _fuse(match, edit)

    def cases(self) -> list[Case]:
        return [
            Case("GELU of 16×64", _gelu, ((16, 64),)),
            Case("GELU of 2048×512", _gelu, ((2048, 512),)),
            Case("SiLU of 2048×512", _silu, ((2048, 512),)),
            Case("layer norm of 16×64", _layer_norm, ((16, 64), (64,))),
            Case("layer norm of 2048×512", _layer_norm, ((2048, 512),)),
            Case("RMS norm of 2048×512", _rms_norm, ((2048, 512),)),
            Case("log(softmax) of 512×512", _log_softmax, ((512, 512),)),
            Case("attention of length 16", _attention, ((2, 4, 16, 16),) * 3),
            Case("attention of length 256", _attention, ((2, 4, 256, 32),) * 3),
            Case("attention of length 1024", _attention, ((1, 4, 1024, 32),) * 3),
        ]


def _fuse(kernel: HandWritten, edit: Editor) -> None:
    for op in kernel.borrowers:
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
    result = edit.call("log_softmax", softmax.source, softmax.dim, softmax.last.output.dtype)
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
        if source.device == "cpu" and edit.graph.hint(source.numel) > _FEW_ELEMENTS:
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


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + (sqrt(2 / pi) * (x + 0.044715 * x**3)).tanh())


def _silu(x: Any) -> Any:
    return x * x.sigmoid()


def _layer_norm(x: Any, weight: Any = None) -> Any:
    centred = x - x.mean(-1, keepdim=True)
    normalised = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return normalised if weight is None else normalised * weight


def _rms_norm(x: Any) -> Any:
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def _log_softmax(x: Any) -> Any:
    return x.softmax(-1).log().mean(-1)


def _attention(query: Any, key: Any, value: Any) -> Any:
    scores = query @ key.mT / sqrt(query.shape[-1])
    future = scores.new_ones(scores.shape[-2:]).triu(1).bool()
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ value
