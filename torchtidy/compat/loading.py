"""The inside of a DataLoader's iterator."""

from typing import Any, NamedTuple

import torch

from torchtidy.compat.binding import attribute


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


def is_batch_waiting(iterator: Any) -> bool:
    """Whether workers have surely made the next batch. With several, the queue may hold a later one."""
    workers = len(getattr(iterator, "_workers", ()))
    if not workers or iterator._shutdown:
        return False
    is_buffered = len(iterator._task_info.get(iterator._rcvd_idx, ())) == 2
    return is_buffered or (workers == 1 and not iterator._data_queue.empty())


def loader_fetch_methods() -> list[tuple[type, str]]:
    """What a DataLoader's iterator calls for each batch, as (class, method name)."""
    module = torch.utils.data.dataloader
    return [
        attribute(module._SingleProcessDataLoaderIter, "_next_data"),
        attribute(module._MultiProcessingDataLoaderIter, "_next_data"),
    ]


def worker_starting_method() -> tuple[type, str]:
    """What starts a DataLoader's workers: once if they persist, and else in each epoch."""
    return attribute(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__")


def batch_making_methods() -> list[tuple[type, str]]:
    """What reads a dataset and collates one batch, in a worker as in the loop's own process."""
    module = torch.utils.data._utils.fetch
    return [attribute(module._MapDatasetFetcher, "fetch"), attribute(module._IterableDatasetFetcher, "fetch")]


def loader_iterator_base() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter
