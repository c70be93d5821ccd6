from collections.abc import Callable, Iterable

from torchtidy.graph.ops import Graph
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import Rule, Trial, caveats
from torchtidy.source.edits import Edit

from .edits import use_foreach
from .parameter_loops import ParameterLoop, Purpose, parameter_loops

_ADVICE: dict[Purpose, tuple[str, str]] = {
    "average": (
        "keeps a moving average of",
        "with torch.no_grad():\n    torch._foreach_lerp_(averages, params, 1 - decay)",
    ),
    "copy": ("copies", "with torch.no_grad():\n    torch._foreach_copy_(targets, params)"),
    "descent": (
        "takes a gradient step for",
        "with torch.no_grad():\n    torch._foreach_add_(params, [p.grad for p in params], alpha=-lr)",
    ),
    "clip-norm": (
        "clips the norm of",
        "norm = torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=True)",
    ),
    "clip-each": (
        "clips the norm of",
        "grads = [p.grad for p in params if p.grad is not None]\n"
        "scales = (max_norm / (torch.stack(torch._foreach_norm(grads)) + 1e-6)).clamp(max=1)\n"
        "torch._foreach_mul_(grads, scales.unbind())  # each to a norm of its own, as now",
    ),
    "clip-value": ("clamps", "torch.nn.utils.clip_grad_value_(params, limit, foreach=True)"),
    "norm": (
        "takes the norm of",
        "norms = torch.stack(torch._foreach_norm({tensors}))  # ord=1 for absolute values\n"
        "total = norms.norm()  # or norms.square().sum()",
    ),
    "other": (
        "works through",
        "# Call each op of the loop once, on the whole list. For example:\n"
        "torch._foreach_mul_({tensors}, factor)",
    ),
}
_UNCHECKED = "Check that this is the formula of your loop: its numbers differ, or were not recorded."
_FOR_AVERAGED_MODEL = (
    "from torch.optim import swa_utils\n"
    "function = swa_utils.get_ema_multi_avg_fn(decay)  # for an equal average, get_swa_multi_avg_fn()\n"
    "averaged = swa_utils.AveragedModel(model, multi_avg_fn=function)"
)


class PerParameterLoop(Rule[ParameterLoop]):
    """A Python loop averages, clips or measures a model's tensors one at a time.

    ## Why it is slow

    A model has hundreds of parameters, most of them small. Each pass of the loop pays for several ops and
    their temporaries, and on a GPU for as many launches, to do very little arithmetic.

    ## Example

    ```python
    for average, param in zip(averages, params):
        average.copy_(decay * average + (1 - decay) * param)
    ```

    ## Fix

    The `torch._foreach_*` ops take whole lists. For gradients, `clip_grad_norm_` and `clip_grad_value_` in
    `torch.nn.utils` already call them.

    ```python
    torch._foreach_lerp_(averages, params, 1 - decay)
    ```
    """

    slug = "per-parameter-loop"
    title = "Loop over parameters"
    safety = "close"
    explains = ("scalar-reads", "repeated-computation", "rebuilt-constant", "per-chunk-ops")

    def find(self, graph: Graph) -> Iterable[ParameterLoop]:
        return parameter_loops(graph)

    def describe(self, loop: ParameterLoop, run: Run) -> Match:
        action, fix = _ADVICE[loop.purpose]
        if any(frame.file.endswith("swa_utils.py") for frame in loop.ops[0].site.frames):
            action, fix = _ADVICE["average"][0], _FOR_AVERAGED_MODEL
        kind = "gradients" if loop.reads_gradients and loop.purpose != "descent" else "parameters"
        return Match(
            message=f"A loop {action} {len(loop.tensors)} {kind} one by one, in {len(loop.ops):,} ops.",
            fix=fix.format(tensors="[p.grad for p in params]" if kind == "gradients" else "params"),
            ops=loop.ops,
        ).with_caveats(
            None if loop.is_checked else _UNCHECKED,
            caveats.rounding_of(loop.tensors if loop.purpose != "copy" else ()),
        )

    def edit(self, loop: ParameterLoop, run: Run) -> Edit:
        return use_foreach(loop.ops[0].site)

    def trial(self, loop: ParameterLoop, run: Run) -> Trial:
        from .foreach_rewrite import as_foreach, as_recorded

        # Half of the time of `clip_grad_norm_` is Python, which its recorded ops do not show.
        is_clipping = loop.purpose == "clip-each"
        return Trial(
            before=_calls(loop)["clip-in-turn"] if is_clipping else as_recorded(loop.ops, run.dataflow()),
            after=as_foreach(loop.ops) if loop.purpose == "other" else _calls(loop)[loop.purpose],
            device=loop.tensors[0].device,
            basis=f"the loop over {len(loop.tensors)} tensors of the recorded shapes, against foreach ops",
        )


def _calls(loop: ParameterLoop) -> dict[str, Callable[[], object]]:
    """The advice for each purpose, on stand-ins for the loop's tensors."""
    import torch
    from torch.nn.utils import clip_grad_norm_, clip_grad_value_

    from torchtidy import compat
    from torchtidy.measure.stand_ins import make_tensor

    is_differentiated = loop.purpose == "norm" and any(op.backward for op in loop.ops)
    tensors = [make_tensor(value).requires_grad_(is_differentiated) for value in loop.tensors]
    others = [torch.randn_like(tensor) for tensor in tensors]
    for tensor, other in zip(tensors, others, strict=True):
        tensor.grad = other

    def clip_each() -> None:
        scales = (1.0 / (torch.stack(compat.foreach("norm")(others)) + 1e-6)).clamp(max=1)
        compat.foreach("mul_")(others, scales.unbind())

    def norm() -> object:
        total = torch.stack(compat.foreach("norm")(tensors)).norm()
        return torch.autograd.grad(total, tensors) if is_differentiated else total

    return {
        "average": lambda: compat.foreach("lerp_")(tensors, others, 0.01),
        "copy": lambda: compat.foreach("copy_")(tensors, others),
        "descent": lambda: compat.foreach("add_")(tensors, [tensor.grad for tensor in tensors], alpha=-0.01),
        "clip-norm": lambda: clip_grad_norm_(tensors, 1.0, foreach=True),
        "clip-in-turn": lambda: [clip_grad_norm_(tensor, 1.0) for tensor in tensors],
        "clip-each": clip_each,
        "clip-value": lambda: clip_grad_value_(tensors, 1.0, foreach=True),
        "norm": norm,
    }
