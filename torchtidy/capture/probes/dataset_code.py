"""What a dataset's code shows about loading it in another way. None of it is run."""

import ast
import dis
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torchtidy.source.places import Frame, is_framework
from torchtidy.source.statements import called_name, statement_at

_RANDOM = re.compile(r"(?i)rand|shuffle|choice|jitter|dropout|bernoulli|multinomial|(?:uniform|normal)_?$")
_CONSTRUCTORS = ("__init__", "__post_init__")
_MUTATORS = frozenset({"append", "extend", "insert", "pop", "popleft", "remove", "setdefault", "update"})
# They give the same for a whole column as for each of its rows.
_CASTS = frozenset(
    {
        *("dict", "tuple", "items", "tensor", "as_tensor", "from_numpy", "array", "asarray", "to_numpy"),
        *("to", "type", "astype", "float", "long", "half", "double", "clone", "copy", "detach"),
    }
)
_DEEPEST, _MOST_HELD = 3, 64


def takes_plain_rows(dataset: Any) -> bool:
    """Whether sample i is row i of each column, at most cast, and not `y[i + 1]` or `x[i] - x[i, 0]`."""
    getter = inspect.getattr_static(type(dataset), "__getitem__", None)
    if not isinstance(getter, FunctionType):
        return True  # a list, an array or a tensor
    code = getter.__code__
    statement = statement_at(Frame(code.co_filename, code.co_firstlineno, code.co_name))
    if statement is None or not isinstance(statement.node, ast.FunctionDef) or code.co_argcount != 2:
        return False
    parents = statement.source.parents
    for node in (part for line in statement.node.body for part in ast.walk(line)):
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.AugAssign, ast.Compare, ast.Slice)):
            return False
        if isinstance(node, ast.Call) and called_name(node) not in _CASTS:
            return False
        is_index = isinstance(node, ast.Name) and node.id == code.co_varnames[1]
        if is_index and getattr(parents[node], "slice", None) is not node:
            return False
    return True


def keeps_state(dataset: Any) -> bool:
    """Whether a method changes the dataset, as `set_epoch` or a counter does. A worker has its own copy."""
    return any(
        not _MUTATORS.isdisjoint(code.co_names)
        or any(each.opname == "STORE_ATTR" for each in dis.get_instructions(code))
        for code in _methods(dataset)
    )


def may_draw_random(held: Any, depth: int = _DEEPEST) -> bool:
    """Whether its code, or a transform that it holds, names a random function. Workers draw out of sight."""
    codes = [held.__code__] if isinstance(held, FunctionType) else _methods(held)
    own_name = held.__name__ if inspect.isbuiltin(held) else type(held).__name__
    if any(map(_RANDOM.search, (own_name, *(name for code in codes for name in code.co_names)))):
        return True
    attributes = held if type(held) is dict else getattr(held, "__dict__", {})
    parts = held if type(held) in (list, tuple) else attributes.values()
    return depth > 0 and len(parts) <= _MOST_HELD and any(may_draw_random(part, depth - 1) for part in parts)


def _methods(instance: Any) -> Iterator[CodeType]:
    for kind in type(instance).__mro__:
        for name, member in vars(kind).items():
            is_own = isinstance(member, FunctionType) and not is_framework(member.__code__.co_filename)
            if is_own and name not in _CONSTRUCTORS:
                yield member.__code__
