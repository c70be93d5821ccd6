"""An FX graph as a few lines for a person to read."""

from operator import getitem
from typing import Any

from torch import fx

_MOST_LINES, _LAST_LINES, _MOST_ITEMS = 10, 3, 6


def listing(module: fx.GraphModule, inputs: list[Any]) -> str:
    nodes = list(module.graph.nodes)
    placeholders = [node for node in nodes if node.op == "placeholder"]
    given = [f"{node.name}: {_described(value)}" for node, value in zip(placeholders, inputs, strict=False)]
    body = [node for node in nodes if node.op != "placeholder" and not _is_piece(node)]
    if len(body) <= _MOST_LINES:
        lines = [_line(node) for node in body]
    else:
        head, tail = body[: _MOST_LINES - _LAST_LINES - 1], body[-_LAST_LINES:]
        lines = [
            *map(_line, head),
            f"# ... {len(body) - len(head) - len(tail):,} more ops",
            *map(_line, tail),
        ]
    return "\n".join([f"# {_joined(given)}", *lines] if given else lines)


def _described(value: Any) -> str:
    if not hasattr(value, "shape"):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _is_piece(node: fx.Node) -> bool:
    return node.target is getitem and isinstance(node.args[1], int)


def _line(node: fx.Node) -> str:
    if node.op == "output":
        results = node.args[0] if isinstance(node.args[0], (list, tuple)) else node.args[:1]
        return f"return {_joined([_text(result) for result in results])}"
    if node.op == "get_attr":
        return f"{node.name} = constant"
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")
    arguments = [*map(_text, node.args), *(f"{key}={_text(value)}" for key, value in node.kwargs.items())]
    return f"{node.name} = {name.partition('.')[0]}({_joined(arguments, most=10)})"


def _text(argument: Any) -> str:
    if isinstance(argument, fx.Node):
        return f"{_text(argument.args[0])}[{argument.args[1]}]" if _is_piece(argument) else argument.name
    if isinstance(argument, (list, tuple)):
        return f"[{_joined([_text(item) for item in argument])}]"
    if isinstance(argument, float):
        return f"{argument:.6g}"
    return repr(argument).removeprefix("torch.")


def _joined(items: list[str], most: int = _MOST_ITEMS) -> str:
    return ", ".join(items if len(items) <= most else [*items[:2], f"... {len(items) - 3} more", items[-1]])
