"""The error that users see."""

from collections.abc import Iterable
from difflib import get_close_matches


class TorchtidyError(ValueError):
    """Bad input or usage. The message is one line and names the cause."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> TorchtidyError:
    choices = sorted(known)
    close = get_close_matches(name.lower().replace("_", "-"), choices, n=1, cutoff=0.5)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return TorchtidyError(f"unknown {kind} {name!r}: {hint}")


def one_line(error: BaseException) -> str:
    """Someone else's exception, short enough for a warning."""
    message = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
