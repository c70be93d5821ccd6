from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchtidy.fx.base import Case, Pass
from torchtidy.graph.ops import Graph

from .lanes.search import Lanes
from .uneven_linears import UnevenLinears, even_linears, find_uneven_linears

if TYPE_CHECKING:
    from torchtidy.fx.editor import Editor

_WIDENING = [shape for width in range(1, 25) for shape in ((width, 64), (width,))]


class BatchLinears(Pass[Lanes | UnevenLinears]):
    """Runs sibling linear layers as one product, with their weights stacked on each call.

    ## Rewrites

    - Linears on one input become one wide linear, whatever their widths, and linears on inputs of one shape
      become one `baddbmm`. At one width, `x @ weight`, `addmm` and `einsum` count as linears too.
    - What the siblings do alike before and after is batched with them, so many small MLPs or attention heads
      become one.
    - The parameters stay where they are. A head whose result goes unused keeps its `None` gradient.

    Stacking the weights once, in the module, gains more: it saves the copy, and autograd and the optimizer
    have fewer tensors to go through.

    ## Declines

    - The layers are large enough to hide their overhead, as the query, key and value of a transformer are.
      Close calls are timed.
    - A weight or an input changes in place between the first layer and the last.
    - The siblings draw random numbers, unless `allow_random=True`, or run under autocast.
    - Results are returned apart and share no earlier work, so that each may get a `backward` of its own.
    - They have several results that are used one by one, so that an unused head could not be told.
    """

    name = "batch-linears"
    order = 60
    safety = "close"

    def find(self, graph: Graph) -> list[Lanes | UnevenLinears]:
        return [*graph.shared(find_uneven_linears), *even_linears(graph)]

    def apply(self, match: Lanes | UnevenLinears, edit: Editor) -> None:
        from .emit.apply import batch_lanes
        from .emit.widen import widen

        if isinstance(match, Lanes):
            batch_lanes(match, edit)
        else:
            widen(match, edit)

    def cases(self) -> list[Case]:
        return [
            Case("8 heads on one input", _on_one_input, ((32, 64), *[(4, 64), (4,)] * 8)),
            Case("64 heads on one input", _on_one_input, ((256, 128), *[(8, 128), (8,)] * 64)),
            Case("24 heads of 24 widths", _on_one_input, ((32, 64), *_WIDENING)),
            Case("16 series, a layer each", _on_each_row, ((16, 32, 32), *[(12, 32), (12,)] * 16)),
            Case("160 series, a layer each", _on_each_row, ((160, 32, 32), *[(12, 32), (12,)] * 160)),
        ]


def _on_one_input(features: Any, *parameters: Any) -> Any:
    import torch

    layers = zip(parameters[::2], parameters[1::2], strict=True)
    return torch.cat([torch.nn.functional.linear(features, *layer) for layer in layers], 1)


def _on_each_row(series: Any, *parameters: Any) -> Any:
    import torch

    layers = zip(series.unbind(), parameters[::2], parameters[1::2], strict=True)
    return torch.stack([torch.nn.functional.linear(*layer) for layer in layers])
