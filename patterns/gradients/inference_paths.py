"""Ops that run other kernels once autograd is off, so that turning it off can change their results."""

from torchtidy.graph.layout import is_contiguous
from torchtidy.graph.ops import Op
from torchtidy.model.run import Run
from torchtidy.rules import caveats
from torchtidy.safety import Safety

_OTHER_KERNELS = frozenset({"scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"})
_ATTENTION_FILES = ("torch/nn/modules/activation.py", "torch/nn/modules/transformer.py")


def _picks_kernel_by_autograd(op: Op) -> bool:
    if op.name in ("linear", "matmul"):
        return any(value.ndim > 2 and not is_contiguous(value) for value in op.inputs)
    return op.name in _OTHER_KERNELS or _is_in_attention(op)


def _is_in_attention(op: Op) -> bool:
    return any(frame.file.replace("\\", "/").endswith(_ATTENTION_FILES) for frame in op.site.frames) and (
        op.name in ("scaled_dot_product_attention", "bmm", "baddbmm")
    )


def safety_without_autograd(ops: list[Op]) -> Safety:
    return "close" if any(map(_picks_kernel_by_autograd, ops)) else "exact"


def caveat_without_autograd(run: Run, ops: list[Op]) -> str | None:
    """In eval mode, torch's attention layers have a fast path that they take only without autograd."""
    weights = {value.object_id for op in ops for value in op.inputs if value.is_parameter}
    in_eval_mode = run.facts is None or not weights.isdisjoint(run.facts.in_eval_mode)
    is_masked = (op.name == "baddbmm" or op.args.get("attn_mask") for op in ops if _is_in_attention(op))
    if in_eval_mode and any(is_masked):
        return (
            "Attention then takes its fast path, which treats masked positions differently. "
            "torch.backends.mha.set_fastpath_enabled(False) prevents that."
        )
    return caveats.rounding_of(op.output for op in ops if _picks_kernel_by_autograd(op))
