"""A progress bar, for someone who is watching and has to wait."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY_S = 0.5


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


@contextmanager
def progress_bar(label: str, total: int, unit: str, *, wanted: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with how much is done. Logs and pipes get no bar."""
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or _is_notebook())
    if not (wanted and total and is_watched):
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", leave=False, delay=_DELAY_S) as bar:
        yield lambda done: bar.update(done - bar.n)
