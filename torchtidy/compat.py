"""Every private torch name that torchtidy touches. They change between releases, so they are kept together."""

import sys
from typing import Any, NamedTuple

import torch


class LoaderState(NamedTuple):
    dataset: Any
    index_sampler: Any
    collate: Any
    worker_pids: list[int]
    persistent_workers: bool
    yielded: int


def loader_state(iterator: Any) -> LoaderState:
    return LoaderState(
        iterator._dataset,
        iterator._index_sampler,
        iterator._collate_fn,
        [worker.pid for worker in getattr(iterator, "_workers", ())],
        iterator._persistent_workers,
        iterator._num_yielded,
    )


def loader_fetch_methods() -> list[tuple[type, str]]:
    """What a DataLoader's iterator calls for each batch, as (class, method name)."""
    module = torch.utils.data.dataloader
    return [
        (module._SingleProcessDataLoaderIter, "_next_data"),
        (module._MultiProcessingDataLoaderIter, "_next_data"),
    ]


def empty_cache_functions() -> dict[str, tuple[Any, str]]:
    """What each `empty_cache` of this build calls, however it was imported, as (owner, name)."""
    names = {
        f"torch.{kind}.empty_cache": f"_{kind}_emptyCache" for kind in ("accelerator", "cuda", "mps", "xpu")
    }
    return {call: (torch._C, name) for call, name in names.items() if hasattr(torch._C, name)}


def compilation_metrics() -> list[Any]:
    """Dynamo's record of its latest compilations, without importing it."""
    utils = sys.modules.get("torch._dynamo.utils")
    return list(utils.get_compilation_metrics()) if utils else []


def graph_break_reasons() -> list[Any]:
    return list(getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ()))


def foreach(name: str) -> Any:
    """The multi-tensor form of an op, such as "lerp_", or None."""
    return getattr(torch, f"_foreach_{name}", None)
