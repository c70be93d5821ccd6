"""Tells, without running it, whether a dataset only hands out rows of arrays that are in memory."""

import inspect
import sys
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchtidy.analysis.facts import Column

# All that a `__getitem__` may name besides its own data: these work on a whole batch as they do on a row.
_CONVERSIONS = frozenset(
    {
        *(
            "torch",
            "np",
            "numpy",
            "dict",
            "tuple",
            "list",
            "isinstance",
            "is_tensor",
            "tolist",
            "item",
            "items",
        ),
        *("tensor", "as_tensor", "from_numpy", "Tensor", "FloatTensor", "LongTensor", "array", "asarray"),
        *("to", "type", "astype", "dtype", "float", "int", "long", "half", "double", "bool"),
        *("float16", "float32", "float64", "int32", "int64", "uint8", "clone", "copy", "detach"),
        *("iloc", "loc", "values", "to_numpy", "view", "reshape", "squeeze", "unsqueeze", "flatten"),
    }
)
_MOST_COLUMNS = 64


def columns_of(dataset: Any) -> tuple[Column, ...]:
    """The arrays whose rows make up a sample, or nothing if a sample takes any other work."""
    name = "dataset"
    while type(dataset) is data.Subset:
        name, dataset = f"{name}.dataset", dataset.dataset
    if type(dataset) is list:
        return _rows_in_list(name, dataset)
    if (whole := _column(name, dataset)) is not None:
        return (whole,)

    code = getattr(inspect.getattr_static(type(dataset), "__getitem__", None), "__code__", None)
    if code is None or code.co_freevars or hasattr(type(dataset), "__getitems__"):
        return ()
    attributes = getattr(dataset, "__dict__", {})
    columns: list[Column] = []
    for used in _names_in(code):
        if used in attributes and not callable(attributes[used]):
            found = _columns_in(f"{name}.{used}", attributes[used])
            if found is None:
                return ()
            columns += found
        elif used not in _CONVERSIONS:
            return ()
    rows = max((column.shape[0] for column in columns), default=0)
    return tuple(column for column in columns if column.shape[0] == rows)


def _names_in(code: CodeType) -> list[str]:
    nested = (name for const in code.co_consts if isinstance(const, CodeType) for name in _names_in(const))
    return list(dict.fromkeys((*code.co_names, *nested)))


def _columns_in(name: str, held: Any) -> list[Column] | None:
    """The columns in one attribute: none in a mere setting, and None where it may be anything."""
    if held is None or isinstance(held, (bool, int, float, str, np.generic)):
        return []
    if (column := _column(name, held)) is not None:
        return [column]
    held = getattr(held, "__dict__", {}).get("data", held)  # a UserDict, such as a tokenizer's output
    if type(held) in (dict, tuple, list) and len(held) <= _MOST_COLUMNS:
        entries = held.items() if type(held) is dict else enumerate(held)
        found = [_column(f"{name}[{key!r}]", part) for key, part in entries]
        return [column for column in found if column is not None] if all(found) else None
    return None


def _column(name: str, held: Any) -> Column | None:
    pandas = sys.modules.get("pandas")
    if type(held) is torch.Tensor and held.ndim and held.layout == torch.strided:
        return Column(name=name, kind="tensor", shape=tuple(held.shape), dtype=_dtype(held))
    if type(held) is np.ndarray and held.ndim and held.dtype.kind in "biuf":  # a memmap reads from disk
        return Column(name=name, kind="array", shape=held.shape, dtype=_dtype(held))
    if pandas is not None and isinstance(held, (pandas.DataFrame, pandas.Series)):
        return Column(name=name, kind="frame", shape=held.shape, dtype="")
    if type(held) is list and len(held) > _MOST_COLUMNS:
        shapes = {_shape_of_row(row) for row in held[:: len(held) // _MOST_COLUMNS]}
        if len(shapes) == 1 and (shape := shapes.pop()) is not None:
            return Column(name=name, kind="list", shape=(len(held), *shape), dtype="")
    return None


def _rows_in_list(name: str, rows: list[Any]) -> tuple[Column, ...]:
    fields = rows[0] if rows and type(rows[0]) in (tuple, list) else rows[:1]
    shapes = [_shape_of_row(field) for field in fields]
    if None in shapes:
        return ()
    return tuple(
        Column(name=name, kind="list", shape=(len(rows), *(shape or ())), dtype="") for shape in shapes
    )


def _shape_of_row(row: Any) -> tuple[int, ...] | None:
    if isinstance(row, (int, float, np.number)):
        return ()
    if type(row) in (torch.Tensor, np.ndarray):
        return tuple(row.shape)
    return (len(row),) if type(row) is list and row and isinstance(row[0], (int, float)) else None


def _dtype(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")
