"""The batched form of some lanes, as the Python that a person would write."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torchtidy.dataflow.columns import Column, Indexed, Joined, Packed, Shared, Stacked
from torchtidy.dataflow.graph import Op, UnknownNumber, Value
from torchtidy.dataflow.lane_names import source_names
from torchtidy.dataflow.lanes import Lanes
from torchtidy.dataflow.pieces import Axis
from torchtidy.dataflow.regions import CASTS, MATMULS, RESHAPES, TRANSPOSES, describe, kind, permutation
from torchtidy.dataflow.stores import Stores

_MOST_OPS = 16
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "eq": "==", "ne": "!="} | {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_METHODS = frozenset(
    "abs clamp clamp_max clamp_min clone contiguous cos detach exp log log1p masked_fill maximum minimum neg "
    "reciprocal relu rsqrt sigmoid sign sin sqrt square tanh tril triu".split()
)
_ACTIVATIONS = frozenset({"elu", "gelu", "leaky_relu", "mish", "silu", "softplus"})
_REDUCTIONS = frozenset(
    {"amax", "amin", "argmax", "argmin", "cumsum", "log_softmax", "logsumexp", "mean", "softmax", "sum"}
)
_ON_LAST_DIMS = {"linear": 3, "layer_norm": 5, "rms_norm": 4, "dropout": 3}  # and how many arguments they take
_LOSSES = frozenset({"l1_loss", "mse_loss"})


class _Unprintable(Exception):
    """The lanes need something that has no short spelling."""


@dataclass
class Code:
    lines: list[str] = field(default_factory=list)
    names: dict[Value | Column, str] = field(default_factory=dict)  # of the tensors and stacks that the lines read
    legend: list[str] = field(default_factory=list)  # explains the names that are not the user's own

    def __str__(self) -> str:
        return "\n".join([*(f"# {line}" for line in self.legend), *self.lines])


def batched_code(lanes: Lanes) -> Code | None:
    if len(lanes.packs) > _MOST_OPS:
        return None
    try:
        return _Printer(lanes).run()
    except _Unprintable:
        return None


class _Printer:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._known = source_names(lanes.cuts, lanes.like.pieces)
        self._code = Code()
        self._texts: dict[Column, str] = {}
        self._taken: Counter[str] = Counter(self._known.values())
        self._at = _lane_dim(lanes)

    def run(self) -> Code:
        lanes, lines = self._lanes, self._code.lines
        for column in lanes.columns:
            if column not in lanes.joins:
                self._texts[column] = self._column(column)
        lines += [f"{self._fresh('result')} = {self._join(column)}" for column in lanes.joins]
        lines += [self._store(group) for group in lanes.stores]
        for column in lanes.loose_columns:
            lines.append(f"{self._fresh('results')} = {self._texts[column]}.unbind({self._at})")
        return self._code

    def _fresh(self, stem: str) -> str:
        self._taken[stem] += 1
        return stem if self._taken[stem] == 1 else f"{stem}{self._taken[stem]}"

    def _name(self, value: Value) -> str:
        if value not in self._code.names:
            name = self._known.get(value) or self._fresh("w" if value.is_parameter else "x")
            if value not in self._known:
                self._code.legend.append(f"{name}: {value.name or 'a tensor'}, {describe(value)}")
            self._code.names[value] = name
        return self._code.names[value]

    def _column(self, column: Column) -> str:
        form, first = column.form, column.first
        if isinstance(form, Shared):
            return self._name(first) if isinstance(first, Value) else _literal(first)
        if isinstance(form, Stacked):
            name = self._code.names[column] = self._fresh("weights" if first.ndim > 1 else "biases")
            what = f"{first.name} and its siblings" if first.name else f"the {len(column.items)} operands"
            self._code.legend.append(f"{name}: torch.stack of {what}, {len(column.items)}×{describe(first)}")
            return name
        if isinstance(form, Indexed):
            return self._indexed(form)
        if not isinstance(form, Packed) or len(form.ops[0].outputs) > 1:
            raise _Unprintable
        name = self._fresh("y")
        self._code.lines.append(f"{name} = {self._call(form)}")
        return name

    def _indexed(self, form: Indexed) -> str:
        base, axes = form.pieces[0]
        dims, count = form.varying_dims, len(form.pieces)
        if form.rows is not None or not dims:
            raise _Unprintable
        index = [_index_text(axis, size) for axis, size in zip(axes, base.shape, strict=True)]
        dim = sum(axis.length is not None for axis in axes[: dims[0]])
        suffix = ""
        if form.indices:
            if dims != list(range(len(dims))):
                raise _Unprintable
            for position in dims:
                starts = [piece.axes[position].start for piece in form.pieces]
                if position not in form.indices and starts != list(range(count)):
                    raise _Unprintable
                index[position] = self._texts[form.indices[position]] if position in form.indices else f"torch.arange({count})"
        else:
            start, length, step = axes[dims[0]]
            pitches = {b.axes[dims[0]].start - a.axes[dims[0]].start for a, b in pairwise(form.pieces)}
            if len(dims) > 1 or len(pitches) > 1 or step != 1 or (pitch := pitches.pop()) < 1:
                raise _Unprintable
            covered = Axis(start, count, pitch) if length is None else Axis(start, (count - 1) * pitch + length)
            index[dims[0]] = _index_text(covered, base.shape[dims[0]])
            if length == pitch:
                suffix = f".unflatten({dim}, ({count}, {length}))"
            elif length is not None:
                suffix = f".unfold({dim}, {length}, {pitch}).movedim(-1, {dim + 1})"
        while index and index[-1] == ":":
            index.pop()
        text = self._name(base) + (f"[{', '.join(index)}]" if index else "") + suffix
        return text if dim == self._at else f"{text}.movedim({dim}, 0)"

    def _call(self, pack: Packed) -> str:
        op, args = pack.ops[0], list(pack.args.values())
        name, rank, count = kind(op), op.output.ndim, len(pack.ops)
        first = self._operand(args[0])
        if name in _OPERATORS and op.args.get("alpha", 1) == 1 and not op.args.get("rounding_mode"):
            return f"{self._operand(args[0], rank)} {_OPERATORS[name]} {self._operand(args[1], rank)}"
        if name == "rsub" and op.args["alpha"] == 1:
            return f"{self._operand(args[1], rank)} - {self._operand(args[0], rank)}"
        if name in _METHODS:
            rest = [self._operand(given, rank) for key, given in list(pack.args.items())[1:] if key != "memory_format"]
            return f"{self._operand(args[0], rank)}.{name}({', '.join(rest)})"
        if name in _ACTIVATIONS:
            settings = [f"{key}={op.args[key]!r}" for key in ("alpha", "approximate", "beta", "negative_slope") if key in op.args]
            return f"F.{name}({', '.join([first, *settings])})"
        if name == "cosine_similarity":
            x1, x2 = (self._operand(given, rank + 1) for given in args[:2])
            return f"F.cosine_similarity({x1}, {x2}, dim={op.args['dim'] % (rank + 1) + 1})"
        if name in MATMULS or name in ("dot", "mv"):
            return self._product(op, args[0], args[1])
        if name == "linear" and _varies(args[1]):
            return self._sibling_linears(op, *args)
        if name in _LOSSES and all(_varies(given) for given in args[:2]) and op.args["reduction"] == 1:
            return f'F.{name}({first}, {self._operand(args[1])}, reduction="none").reshape({count}, -1).mean(1)'
        if name == "scaled_dot_product_attention" and op.args["attn_mask"] is None and all(map(_varies, args[:3])):
            settings = [f"{key}={op.args[key]}" for key in ("dropout_p", "is_causal", "scale") if op.args[key]]
            return f"F.{name}({', '.join([*map(self._operand, args[:3]), *settings])})"
        if not _varies(args[0]) or any(map(_varies, args[1:])):
            raise _Unprintable
        return self._call_on_one(op, first, args, count)

    def _call_on_one(self, op: Op, source: str, args: list[Any], count: int) -> str:
        name, rank = kind(op), op.inputs[0].ndim
        if name in _ON_LAST_DIMS:
            return f"F.{name}({', '.join(map(self._operand, args[: _ON_LAST_DIMS[name]]))})"
        if name in RESHAPES and op.overload != "dtype":
            return f"{source}.reshape({', '.join(map(str, (count, *op.output.shape)))})"
        if name in TRANSPOSES:
            order = permutation(op)
            is_last_two = order == [*range(rank - 2), rank - 1, rank - 2]
            return f"{source}.mT" if is_last_two else f"{source}.permute(0, {', '.join(str(dim + 1) for dim in order)})"
        if name in CASTS and op.output.device == op.inputs[0].device:
            return f"{source}.to(torch.{op.output.dtype})"
        if (name in _REDUCTIONS or name == "linalg_vector_norm") and rank and op.args.get("dtype") is None:
            given = op.args.get("dim")
            dims = [dim % rank - rank for dim in ([given] if isinstance(given, int) else given or range(rank))]
            if len(dims) > 1 and name.startswith("arg"):
                raise _Unprintable
            settings = f"dim={dims[0] if len(dims) == 1 else tuple(dims)}" + ", keepdim=True" * bool(op.args.get("keepdim"))
            if name in _REDUCTIONS:
                return f"{source}.{name}({settings})"
            return f"torch.linalg.vector_norm({source}, {op.args['ord']}, {settings})"
        raise _Unprintable

    def _product(self, op: Op, left: Column, right: Column) -> str:
        ranks = left.first.ndim, right.first.ndim
        if not _varies(right) and ranks[1] <= 2:
            return f"{self._operand(left)} @ {self._operand(right)}"
        if ranks == (1, 1):
            return f"({self._operand(left)} * {self._operand(right)}).sum(-1)"
        if ranks == (2, 1) and not _varies(left):
            return f"{self._operand(right)} @ {self._operand(left)}.T"
        if 1 in ranks:
            raise _Unprintable
        return f"{self._operand(left, op.output.ndim)} @ {self._operand(right, op.output.ndim)}"

    def _sibling_linears(self, op: Op, source: Column, weight: Column, bias: Column | None) -> str:
        rows, weights = self._operand(source), self._operand(weight)
        if bias is not None and not _varies(bias):
            raise _Unprintable
        if not _varies(source):
            biases = "" if bias is None else f", {self._operand(bias)}.flatten()"
            wide = f"F.linear({rows}, {weights}.flatten(0, 1){biases})"
            return f"{wide}.unflatten(-1, ({len(weight.items)}, -1)).movedim(-2, 0)"
        if source.first.ndim == 2 and bias is not None:
            return f"torch.baddbmm({self._operand(bias)}[:, None], {rows}, {weights}.mT)"
        product = f'torch.einsum("n...i,noi->n...o", {rows}, {weights})'
        return product if bias is None else f"{product} + {self._operand(bias, op.output.ndim)}"

    def _operand(self, given: Any, rank: int = 0) -> str:
        """With `rank`, a column is made to broadcast against lanes of that many dims."""
        if not isinstance(given, Column):
            return _literal(given)
        missing = rank - given.first.ndim if _varies(given) else 0
        return self._texts[given] + (f"[:{', None' * missing}]" if missing > 0 else "")

    def _join(self, column: Column) -> str:
        assert isinstance(column.form, Joined)
        join, texts = column.form.joins[0], []
        for part, group in zip(column.form.parts, join.groups, strict=True):
            text = self._texts[part]
            if len(group) > 1 and not _varies(part):
                raise _Unprintable
            if join.how == "sum":
                term = f"{text}.sum({self._at})" if len(group) > 1 else text
                texts += [] if term in ("0", "0.0") else [f"{'-' if join.negated[group[0]] else '+'} {term}"]
            elif len(group) > 1:
                text += "" if self._at == join.dim else f".movedim({self._at}, {join.dim})"
                texts.append(text if join.how == "stack" else f"{text}.flatten({join.dim}, {join.dim + 1})")
            else:
                texts.append(f"{text}.unsqueeze({join.dim})" if join.how == "stack" else text)
        if join.how == "sum":
            return " ".join(texts).removeprefix("+ ")
        return texts[0] if len(texts) == 1 else f"torch.cat([{', '.join(texts)}], {join.dim})"

    def _store(self, group: Stores) -> str:
        base, axes = group.target.pieces[0]
        rank = sum(axis.length is not None for axis in axes)
        source = self._operand(group.source, rank)
        if not group.target.indices:
            is_number = not isinstance(group.source.first, Value)
            update = "fill_" if is_number and group.update == "copy_" else group.update
            return f"{self._indexed(group.target)}.{update}({source})"
        dims = group.target.varying_dims
        if group.update == "copy_":
            return f"{self._indexed(group.target)} = {source}"
        if group.update != "add_" or dims != list(group.target.indices) or len(dims) + rank != base.ndim:
            raise _Unprintable
        if dims != list(range(len(dims))) or axes[len(dims) :] != tuple(Axis(0, size) for size in base.shape[len(dims) :]):
            raise _Unprintable
        name, indices = self._name(base), ", ".join(self._texts[column] for column in group.target.indices.values())
        values = source if isinstance(group.source.first, Value) else f"{name}.new_tensor({source})"
        return f"{name}.index_put_([{indices}], {values}, accumulate=True)"


def _lane_dim(lanes: Lanes) -> int:
    """Chunks of the last dim that are only worked on along it need not be moved to the front."""
    first = lanes.indexed[0][0].pieces[0].base if lanes.indexed else None
    if first is None or lanes.stores or any(isinstance(column.form, Stacked) for column in lanes.columns):
        return 0
    last = first.ndim - 1
    for form, views in lanes.indexed:
        if form.varying_dims != [last] or {form.pieces[0].base.ndim, views[0].ndim} != {first.ndim}:
            return 0
    for pack in lanes.packs:
        op, name = pack.ops[0], kind(pack.ops[0])
        on_last = op.args.get("dim") in (-1, last, [-1], [last]) or len(op.args.get("normalized_shape", ())) == 1
        is_elementwise = name in _OPERATORS or name in _METHODS - {"tril", "triu"} or name in _ACTIVATIONS
        shared = [given.first for given in pack.args.values() if isinstance(given, Column) and not _varies(given)]
        if op.output.ndim != first.ndim or not (on_last or is_elementwise or name in ("linear", "dropout")):
            return 0
        if name != "linear" and any(value.ndim > 1 for value in shared):
            return 0
    return last


def _varies(given: Any) -> bool:
    return isinstance(given, Column) and not isinstance(given.form, Shared)


def _index_text(axis: Axis, size: int) -> str:
    if axis.length is None:
        return "" if axis.is_dynamic else str(axis.start)
    end = axis.start + (axis.length - 1) * axis.step + 1
    return f"{axis.start or ''}:{end if end + axis.step <= size else ''}" + (f":{axis.step}" if axis.step > 1 else "")


def _literal(given: Any) -> str:
    if isinstance(given, UnknownNumber):
        return "number"
    if isinstance(given, list):
        if any(isinstance(item, Column) for item in given):
            raise _Unprintable
        return repr(tuple(given))
    return f'float("{given}")' if isinstance(given, float) and given - given != 0 else repr(given)
