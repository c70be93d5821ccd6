"""Finding a line that runs no op in the step, such as a setting made at the top of a script."""

import ast
from collections.abc import Callable, Iterable, Iterator

from torchtidy.source import Frame, Site, is_library, source_lines


def calls_in_user_files(sites: Iterable[Site], wanted: Callable[[str, ast.Call], bool]) -> list[Frame]:
    """The calls that `wanted(name, call)` accepts, in the user's files that the sites pass through."""
    files = dict.fromkeys(frame.file for site in sites for frame in site.frames)
    return [frame for file in files if not is_library(file) for frame in _calls_in(file, wanted)]


def _calls_in(file: str, wanted: Callable[[str, ast.Call], bool]) -> Iterator[Frame]:
    try:
        tree = ast.parse("".join(source_lines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    for call in sorted(calls, key=lambda call: call.lineno):
        if wanted(getattr(call.func, "attr", None) or getattr(call.func, "id", ""), call):
            yield Frame(file, call.lineno)


def nearest_before(candidates: list[Frame], site: Site) -> Frame | None:
    """The candidate that stands closest above a line of this stack, or else the first."""
    distances = [
        (frame.line - candidate.line, candidate)
        for candidate in candidates
        for frame in site.frames
        if frame.file == candidate.file and frame.line >= candidate.line
    ]
    return min(distances)[1] if distances else next(iter(candidates), None)
