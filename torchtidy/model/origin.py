"""Where a script made its optimizers, loaders and models."""

from dataclasses import dataclass
from typing import Literal

from torchtidy.source.places import Site


@dataclass(frozen=True, kw_only=True)
class Origin:
    kind: Literal["optimizer", "loader", "model"]
    name: str  # of its class; for a loader, of its dataset's
    site: Site
    parameters: frozenset[int] = frozenset()  # by `Value.object_id`
    batching: tuple[int | None, int, bool] | None = None  # of a loader: batch size, workers, whether in order
