"""Errors that a graph raises as it runs. Dynamo has removed the `except` and `with` blocks around it."""

import ast
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

import torch

from torchtidy import compat
from torchtidy.source.parsed import SourceFile, source_of
from torchtidy.source.places import Frame, is_framework

# No kernel raises these, so Dynamo has met them by the time that it has traced the block.
_PYTHONS_OWN = frozenset(
    {"AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "StopIteration", "TypeError"}
    | {"KeyboardInterrupt", "ValueError"}
)


def has_handler(frame: Frame) -> bool:
    """Whether the line is in a `try` block that may catch an op's error."""
    tried = [] if is_framework(frame.file) else source_of(frame.file).shared(_tried_lines)
    return any(frame.line in lines for lines in tried)


def _tried_lines(source: SourceFile) -> list[range]:
    nodes = ast.walk(source.tree) if "except" in source.text else ()
    return [
        range(node.lineno, node.handlers[0].lineno)
        for node in nodes
        if isinstance(node, ast.Try) and not all(map(_catches_only_pythons, node.handlers))
    ]


def _catches_only_pythons(handler: ast.ExceptHandler) -> bool:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return all(isinstance(kind, ast.Name) and kind.id in _PYTHONS_OWN for kind in kinds)


def leaving_modes_on_error(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph that enters `no_grad`, autocast or inference mode, and would stay there if an op failed."""
    grad_enabled = torch.is_grad_enabled()

    def run(*inputs: Any) -> Any:
        try:
            return forward(*inputs)
        except BaseException as error:
            frames = (frame for frame, _ in walk_tb(error.__traceback__))
            graph = next((each for each in frames if each.f_code.co_filename.startswith("<eval_with")), None)
            for entered in reversed(list(graph.f_locals.values()) if graph else []):
                if isinstance(entered, compat.ENTERED_MODES):
                    entered.__exit__(None, None, None)
            torch.set_grad_enabled(grad_enabled)
            raise

    return run
