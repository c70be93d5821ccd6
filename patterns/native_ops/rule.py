from collections.abc import Iterator, Sequence
from functools import partial

from torchtidy.graph.ops import Op
from torchtidy.graph.regions import data_inputs, describe, in_order, is_view, readers
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules.pattern import Pattern

from .attention import Attention
from .formulas import Activation, HandWritten, Norm
from .matcher import find_kernels
from .softmaxes import LogSoftmax

_ACTIVATIONS = {
    "gelu": ("GELU", "F.gelu(x)"),
    "gelu_tanh": ("GELU", 'F.gelu(x, approximate="tanh")'),
    "silu": ("SiLU", "F.silu(x)"),
}


class HandWrittenKernel(Pattern):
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

    def check(self, run: Run) -> Iterator[Match]:
        for kernel in run.dataflow().shared(find_kernels):
            if isinstance(kernel, Attention) and kernel.unfused_because:
                continue
            name, fix = _advice(kernel)
            match = Match(
                message=f"{name} is written as {sum(not is_view(op) for op in kernel.ops)} small ops, "
                f"where one native op serves.",
                fix=fix,
                ops=in_order([*kernel.ops, *kernel.idle, *_making_causal_mask(kernel)]),
                site=kernel.anchor.site,
                evidence="likely" if kernel.assumed or kernel.idle else "proven",
                assumed=kernel.assumed,
            )
            differs = kernel.differs
            if isinstance(kernel, Attention) and kernel.dropout:
                differs = differs or "the native op draws other numbers for its dropout"
            if differs:
                match.safety = "changes-training"
                match.fix += f"\n# The numbers change a little: {differs}."
            if differs or kernel.assumed or kernel.borrowers or isinstance(kernel, Attention):
                match.trial = partial(_trial, kernel)
            if isinstance(kernel, Norm) and kernel.function == "rms_norm" and kernel.result.device == "cpu":
                match.modelled_s, match.basis = 0.0, "on a CPU the native op runs much the same small ops"
            yield match


def _trial(kernel: HandWritten, run: Run, match: Match) -> Trial:
    from .trial import build

    return build(kernel, run, match)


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


def _advice(kernel: HandWritten) -> tuple[str, str]:
    """What the kernel is, and the code to put in its place."""
    if isinstance(kernel, Attention):
        name = f"Attention with {describe(kernel.anchor.output)} scores"
        if kernel.idle:
            return (
                name,
                "out, _ = attention(query, key, value, need_weights=False)  # if the weights go unused",
            )
        return name, _library_hint(kernel, 'attn_implementation="sdpa"') + _attention_fix(kernel)
    if isinstance(kernel, LogSoftmax):
        fix = f"log_probs = F.log_softmax(logits, dim={kernel.softmax.dim})"
        if any(user.name.startswith("nll_loss") for user in kernel.result.users):
            fix += "\n# Or, together with nll_loss:\nloss = F.cross_entropy(logits, target)"
        return f"`log_softmax` of a {describe(kernel.result)} tensor", fix
    if isinstance(kernel, Norm):
        name = "Layer norm" if kernel.function == "layer_norm" else "RMS norm"
        return f"{name} of a {describe(kernel.source)} tensor", _norm_fix(kernel)
    assert isinstance(kernel, Activation)
    name, call = _ACTIVATIONS[kernel.function]
    setting = "gelu_pytorch_tanh" if kernel.function == "gelu_tanh" else kernel.function
    gain = "" if kernel.gain == 1 else f"{kernel.gain:.8g} * "
    fix = f"y = {gain}{call}{' * other' * len(kernel.factors)}"
    return f"{name} of a {describe(kernel.source)} tensor", _library_hint(
        kernel, f'the activation "{setting}"'
    ) + fix


def _library_hint(kernel: HandWritten, setting: str) -> str:
    frame = kernel.anchor.site.statement
    if frame is None or "/transformers/" not in frame.file.replace("\\", "/"):
        return ""
    return f"# In the transformers config, choose {setting}, which runs:\n"


def _attention_fix(attention: Attention) -> str:
    options, notes = [], []
    actions = [step.action for step in attention.masks]
    if attention.is_causal or attention.may_be_causal:
        options.append("is_causal=True")
    elif actions:
        options.append(f"attn_mask={_mask_name(actions)}")
    if attention.may_be_causal:
        notes.append(f"If the mask is not the causal one, pass attn_mask={_mask_name(actions)} instead.")
    if len(actions) > 1:
        notes.append("`bias` is all the masks in one: what is added, and -inf where a score is hidden.")
    if attention.dropout:
        options.append(f"dropout_p={attention.dropout:g} if self.training else 0.0")
    if attention.assumed or attention.query_scales:
        notes.append("It divides the scores by sqrt(q.size(-1)). For another factor, pass scale=.")
    elif abs(attention.scale**2 * attention.key.shape[-1] - 1) > 1e-9:
        options.append(f"scale={attention.scale:.8g}")
    parts = (attention.query, attention.key, attention.value)
    if any(len(part.order) != 4 for part in parts) or any(op.name == "einsum" for op in attention.ops):
        notes.append("q, k and v must be (batch, heads, length, features). For one head, use q.unsqueeze(1).")
    call = f"out = F.scaled_dot_product_attention({', '.join(['q', 'k', 'v', *options])})"
    return "\n".join([call, *(f"# {note}" for note in notes)])


def _mask_name(actions: Sequence[str]) -> str:
    return {"hide": "~hidden", "keep": "allowed"}.get(" ".join(actions), "bias")


def _norm_fix(norm: Norm) -> str:
    weight = "weight" if norm.weight else None
    if norm.gain != 1:  # an unbiased variance
        weight = f"{weight or f'x.new_ones({norm.shape})'} * {norm.gain:.8g}"
    arguments = ["x" if norm.is_trailing else "x.movedim(1, -1)", str(tuple(norm.shape))]
    arguments += [f"weight={weight}"] * bool(weight) + ["bias=bias"] * bool(norm.bias)
    arguments.append("eps=eps" if norm.assumed or not isinstance(norm.eps, float) else f"eps={norm.eps:.6g}")
    call = f"F.{norm.function}({', '.join(arguments)})" + ("" if norm.is_trailing else ".movedim(-1, 1)")
    return f"y = {call}{' * other' * len(norm.factors)}"
