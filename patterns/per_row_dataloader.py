from collections.abc import Iterator

from torchtidy.analysis.loading import Wait, loader_waits
from torchtidy.analysis.pattern import Match, Pattern
from torchtidy.analysis.run import Run

# Taking a batch with one index still costs the sampler's list and one copy.
_SHARE_SAVED = 0.9


class PerRowDataLoader(Pattern):
    """A DataLoader fetches rows that are already in memory one by one, and then stacks them again.

    ## Why it is slow

    For each row of each batch, the loader calls `__getitem__` and makes a small tensor per column. The
    default collation then copies those back into one. A slice or one index does the same in a single call.

    ## Example

    ```python
    loader = DataLoader(TensorDataset(x, y), batch_size=2048, shuffle=True)
    ```

    ## Fix

    Hand the dataset a whole batch of indices. The batches and their order stay the same.

    ```python
    loader = DataLoader(TensorDataset(x, y), sampler=loader.batch_sampler, batch_size=None)
    ```

    Without shuffling, `zip(x.split(2048), y.split(2048))` copies nothing at all. Its batches are views, so
    do not change them in place.
    """

    slug = "per-row-dataloader"
    title = "Rows in memory fetched one by one"

    def check(self, run: Run) -> Iterator[Match]:
        for wait in run.shared(loader_waits):
            loader = wait.loader
            if wait.rows is None or (wait.has_workers and wait.waited_s < 0.1 * run.step_time_s):
                continue
            # Only for a plain TensorDataset do we know all that a row costs. Otherwise the timed wait is
            # better.
            replayable = loader is not None and loader.is_tensor_dataset and not loader.workers
            source = "tensors in memory" if loader is None else f"`{loader.dataset}`, which is in memory,"
            yield Match(
                message=f"Each batch fetches {wait.rows:,} rows of {source} one by one, and stacks them.",
                fix=_fix(wait),
                events=wait.events,
                site=wait.site,
                count=wait.fetches,
                evidence="likely" if loader is None else "proven",
                trial="batch_slicing" if replayable else None,
                details=wait,
                modelled_s=_SHARE_SAVED * wait.exposed_s(run),
                basis="the wait for batches, less a tenth for taking each with one index",
            )


def _fix(wait: Wait) -> str:
    loader = wait.loader
    lines = []
    if loader is not None and not loader.is_tensor_dataset:
        names = ", ".join(dict.fromkeys(column.name for column in loader.columns))
        lines += [
            f"# Convert {names} to tensors once, as __getitem__ does for a row.",
            "dataset = TensorDataset(*columns)",
        ]
    if loader is not None and not loader.shuffles:
        lines += [
            f"for batch in zip(*(column.split({loader.batch_size}) for column in dataset.tensors)):",
            "    ...  # these are views: do not change them in place",
        ]
    else:
        lines.append("loader = DataLoader(dataset, sampler=loader.batch_sampler, batch_size=None)")
    return "\n".join(lines)
