"""A loop over parameters as it was recorded, against the foreach call that the finding advises."""

from collections.abc import Callable

import torch

from torchtidy import compat
from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run

from .foreach_rewrite import as_foreach, as_recorded
from .parameter_loops import ParameterLoop


def build(run: Run, match: Match) -> Trial:
    loop: ParameterLoop = match.details
    return Trial(
        before=_clip_in_turn(loop) if loop.purpose == "clip-each" else as_recorded(loop.ops, run.dataflow()),
        after=as_foreach(loop.ops) if loop.purpose == "other" else _advised(loop),
        device=loop.tensors[0].device,
        basis=f"the loop over {len(loop.tensors)} tensors of the recorded shapes, against foreach ops",
    )


def _advised(loop: ParameterLoop) -> Callable[[], object]:
    tensors = [make_tensor(value) for value in loop.tensors]
    if loop.purpose == "norm":
        return _norms(tensors, differentiated=any(op.backward for op in loop.ops))
    others = [torch.randn_like(tensor) for tensor in tensors]
    for tensor, other in zip(tensors, others, strict=True):
        tensor.grad = other
    calls: dict[str, Callable[[], object]] = {
        "average": lambda: compat.foreach("lerp_")(tensors, others, 0.01),
        "copy": lambda: compat.foreach("copy_")(tensors, others),
        "descent": lambda: compat.foreach("add_")(tensors, [tensor.grad for tensor in tensors], alpha=-0.01),
        "clip-norm": lambda: torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True),
        "clip-each": lambda: _clip_each(others),
        "clip-value": lambda: torch.nn.utils.clip_grad_value_(tensors, 1.0, foreach=True),
    }
    return calls[loop.purpose]


def _clip_in_turn(loop: ParameterLoop) -> Callable[[], object]:
    """The calls themselves, since half of their time is Python that the recorded ops do not show."""
    tensors = [make_tensor(value) for value in loop.tensors]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    return lambda: [torch.nn.utils.clip_grad_norm_(tensor, 1.0) for tensor in tensors]


def _clip_each(gradients: list[torch.Tensor]) -> None:
    scales = (1.0 / (torch.stack(compat.foreach("norm")(gradients)) + 1e-6)).clamp(max=1)
    compat.foreach("mul_")(gradients, scales.unbind())


def _norms(tensors: list[torch.Tensor], *, differentiated: bool) -> Callable[[], object]:
    for tensor in tensors:
        tensor.requires_grad_(differentiated)

    def call() -> object:
        total = torch.stack(compat.foreach("norm")(tensors)).norm()
        return torch.autograd.grad(total, tensors) if differentiated else total

    return call
