"""Finding a line that runs no op in the step, such as a setting made at the top of a script."""

import ast
from collections.abc import Callable

from torchtidy.source.parsed import source_of
from torchtidy.source.places import Frame, Site, is_library
from torchtidy.source.statements import called_name


def calls_in_user_files(
    site: Site, wanted: Callable[[str, ast.Call], bool], *, nearby: bool = False
) -> list[Frame]:
    """The calls that `wanted(name, call)` accepts, in the user's files that the stack passes through.

    With `nearby`, top-level functions and classes are left out unless the stack is in them.
    """
    found = []
    for file in dict.fromkeys(frame.file for frame in site.frames if not is_library(frame.file)):
        lines = [frame.line for frame in site.frames if frame.file == file]
        for statement in source_of(file).tree.body:
            is_around = any(statement.lineno <= line <= (statement.end_lineno or 0) for line in lines)
            if is_around or not (nearby and isinstance(statement, (ast.FunctionDef, ast.ClassDef))):
                calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
                found += sorted(Frame(file, call.lineno) for call in calls if wanted(called_name(call), call))
    return found


def nearest_before(candidates: list[Frame], site: Site) -> Frame | None:
    """The candidate that stands closest above a line of this stack, or else the first."""
    distances = [
        (frame.line - candidate.line, candidate)
        for candidate in candidates
        for frame in site.frames
        if frame.file == candidate.file and frame.line >= candidate.line
    ]
    return min(distances)[1] if distances else next(iter(candidates), None)
