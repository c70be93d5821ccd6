from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torchtidy.graph.ops import Graph, Op
from torchtidy.graph.regions import data_inputs, describe, in_order, is_view, readers
from torchtidy.measure.trial import CannotReplay
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import Case, Declined, Rule, Trial

from ..advice import advise, sketch
from .attention import Attention
from .cases import cases
from .emit import fuse
from .formulas import Activation, HandWritten, Norm
from .matcher import find_kernels
from .softmaxes import LogSoftmax

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

_TITLES = {
    "gelu": "GELU",
    "gelu_tanh": "GELU",
    "silu": "SiLU",
    "layer_norm": "Layer norm",
    "rms_norm": "RMS norm",
}
_WITHOUT_WEIGHTS = "out, _ = attention(query, key, value, need_weights=False)  # if the weights go unused"


class HandWrittenKernel(Rule[HandWritten]):
    """Attention, a normalisation or an activation is made of small ops, where torch has one native op.

    ## Why it is slow

    Each small op reads and writes a whole tensor, and autograd keeps most of them for backward. The native op
    makes one pass. Fused attention never stores its scores at all.

    It covers attention, layer norm, RMS norm, GELU, SiLU and `log(softmax)`, however the algebra is arranged.

    ## Example

    ```python
    scores = (q @ k.transpose(-2, -1) / math.sqrt(64)).masked_fill(future, float("-inf"))
    mixed = scores.softmax(-1) @ v
    hidden = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    ```

    ## Fix

    ```python
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    hidden = F.gelu(x, approximate="tanh")
    ```

    Fused attention takes (batch, heads, length, features), has no second derivative, and gives zeros for a
    row that a boolean mask hides entirely. `nn.MultiheadAttention` uses it with `need_weights=False`. On a
    CPU, attention with dropout or a trained bias has no fused kernel and is not reported, and `rms_norm` runs
    the usual small ops.
    """

    slug = "hand-written-kernel"
    title = "Hand-written version of a native op"
    safety = "close"
    fix_pass = "fuse-native"
    explains = ("rebuilt-constant",)
    pass_order = 80  # after the batching passes, which cannot batch all that it emits

    def find(self, graph: Graph) -> list[HandWritten]:
        return find_kernels(graph)

    def describe(self, found: HandWritten, run: Run) -> Match | None:
        if isinstance(found, Attention) and found.unfused_because:
            return None
        subject, result, call = _subject(found)
        match = Match(
            message=f"{subject} is written as {sum(not is_view(op) for op in found.ops)} small ops, "
            f"where one native op serves.",
            fix=f"{result} = {call}",
            ops=in_order([*found.ops, *found.idle, *(_making_causal_mask(found))]),
            site=found.anchor.site,
            evidence="likely" if found.assumed or found.idle else "proven",
            assumed=found.assumed,
        )
        advise(match, run.dataflow(), partial(self.rewrite, found), usual=self.safety, result=result)
        if found.differs or found.assumed or found.borrowers or isinstance(found, (Attention, LogSoftmax)):
            match.trial = partial(self._trial, found)
        if found.idle:  # the ops are those of `nn.MultiheadAttention`
            match.fix, match.draft = sketch(_WITHOUT_WEIGHTS), None
        else:
            match.fix = "\n".join([match.fix, *(f"# {hint}" for hint in _hints(found))])
        if isinstance(found, Norm) and found.function == "rms_norm" and found.result.device == "cpu":
            match.modelled_s, match.basis = 0.0, "on a CPU the native op runs much the same small ops"
        return match

    def rewrite(self, found: HandWritten, editor: Editor) -> None:
        """Replaces a formula written in small ops with the native op that computes it.

        ## Rewrites

        Formulas are compared by algebra, so operand order, `pow` or products, `rsqrt` or a division, and
        `var` or a mean of squares are all alike.

        - Attention by `matmul`, `bmm` or `einsum`, with any scaling and masks, becomes
          `scaled_dot_product_attention`. A row whose keys are all hidden gives what it did: an even mix for a
          finite fill, and NaN for `-inf`.
        - Layer norm, also with an unbiased variance or over the channels, becomes `layer_norm`, and RMS norm
          `rms_norm`.
        - GELU in its tanh and erf forms becomes `gelu`, and SiLU `silu`.
        - `log(softmax(x))` and `x - logsumexp(x)` become `log_softmax`. On a CPU, a call in which a
          probability underflows runs as written.

        A softmax may itself be written with `exp` and `sum`.

        ## Declines

        - The native op would not give close results: the formula runs in half precision, rounds its
          constants, adds `eps` after the square root, or keeps a log finite with an epsilon.
        - Attention drops weights out. On a CPU the native op is then slower. Elsewhere it draws other random
          numbers, so it needs `allow_random=True`.
        - On a CPU, attention's mask takes a gradient, or its values and keys differ in width: no kernel
          serves.
        - On other devices, attention in training adds a mask that may hide a whole row, where the fused
          backward differs. On a CPU each call checks its mask, and runs such a batch as written.
        - On other devices, attention hides scores with a number as mild as -1e4, which large scores outweigh,
          or an op such as `nan_to_num` or `clamp` could tell the -inf of `log(softmax(x))`.
        - Attention, a layer norm over the channels, or on a CPU an RMS norm, measures no faster.
        """
        fuse(found, editor)

    def cases(self) -> list[Case]:
        return cases()

    def _trial(self, found: HandWritten, run: Run, match: Match) -> Trial:
        """The native op as a person would call it, without the pass's checks."""
        from torchtidy.estimate.drafts import draft_trial
        from torchtidy.fx.draft import draft

        if isinstance(found, Attention) and found.may_be_causal:
            found = replace(found, is_causal=True)
        try:
            drafted = draft(run.dataflow(), match.ops, partial(fuse, found))
        except Declined as reason:
            raise CannotReplay(str(reason)) from None
        return draft_trial(drafted, match, run.dataflow(), "the native op")


def _making_causal_mask(kernel: HandWritten) -> list[Op]:
    """The ops that `is_causal=True` leaves with nothing to do."""
    if not isinstance(kernel, Attention) or not (kernel.is_causal or kernel.may_be_causal):
        return []
    unneeded, value = set(kernel.ops), kernel.masks[0].mask
    while value and (op := value.producer) and not op.opaque and unneeded.issuperset(readers(value)):
        sources = data_inputs(op)
        if len(sources) > 1 or op.random or (sources and sources[0].requires_grad):
            break
        unneeded.add(op)
        value = sources[0] if sources else None
    return list(unneeded.difference(kernel.ops))


def _subject(kernel: HandWritten) -> tuple[str, str, str]:
    """What the ops compute, a name for their result, and a sketch of the call."""
    if isinstance(kernel, Attention):
        subject = f"Attention with {describe(kernel.anchor.output)} scores"
        return subject, "out", "F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)"
    if isinstance(kernel, LogSoftmax):
        return f"`log_softmax` of a {describe(kernel.result)} tensor", "log_probs", "F.log_softmax(x, dim)"
    assert isinstance(kernel, (Activation, Norm))
    call = f"F.{kernel.function.removesuffix('_tanh')}(x, ...)"
    return f"{_TITLES[kernel.function]} of a {describe(kernel.source)} tensor", "y", call


def _hints(kernel: HandWritten) -> Iterator[str]:
    frame = kernel.anchor.site.statement
    in_transformers = frame is not None and "/transformers/" in frame.file.replace("\\", "/")
    if isinstance(kernel, Attention):
        if kernel.may_be_causal:
            yield "If the mask is the causal one, pass is_causal=True in its place, for the whole saving."
        if kernel.dropout:
            yield "Outside training, pass dropout_p=0.0."
        if in_transformers:
            yield 'In the transformers config, attn_implementation="sdpa" does this.'
    elif isinstance(kernel, Activation) and in_transformers:
        setting = "gelu_pytorch_tanh" if kernel.function == "gelu_tanh" else kernel.function
        yield f'In the transformers config, the activation "{setting}" does this.'
    elif isinstance(kernel, LogSoftmax) and any(op.name.startswith("nll_loss") for op in kernel.result.users):
        yield "Together with the nll_loss that follows, that is one F.cross_entropy."
