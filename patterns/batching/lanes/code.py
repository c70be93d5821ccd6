"""The batched form of some lanes, as the Python that a person would write."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from torchtidy.graph.cuts import Axis
from torchtidy.graph.ops import UnknownNumber, Value
from torchtidy.graph.regions import describe, kind

from ..columns import Indexed, Joined, LaneColumn, Numbers, Packed, Shared, Stacked
from ..stores import Stores
from .calls import ELEMENTWISE, Calls, Unprintable, literal, varies
from .names import source_names
from .search import Lanes

_MOST_OPS = 16


@dataclass
class Code:
    lines: list[str] = field(default_factory=list)
    # What the lines read: tensors, stacks of them, and lists of numbers.
    names: dict[Value | LaneColumn | tuple[int, ...], str] = field(default_factory=dict)
    legend: list[str] = field(default_factory=list)  # explains the names that are not the user's own

    def __str__(self) -> str:
        return "\n".join([*(f"# {line}" for line in self.legend), *self.lines])


def batched_code(lanes: Lanes) -> Code | None:
    if len(lanes.packs) > _MOST_OPS:
        return None
    try:
        return _Printer(lanes).run()
    except Unprintable:
        return None


class _Printer:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._known = source_names(lanes.cuts, lanes.similar.pieces)
        self._code = Code()
        self._texts: dict[LaneColumn, str] = {}
        self._indices: dict[tuple[int, ...], str] = {}
        self._calls = Calls(self._texts)
        self._taken: Counter[str] = Counter(self._known.values())
        self._at = _lane_dim(lanes)

    def run(self) -> Code:
        lanes, lines = self._lanes, self._code.lines
        for column in lanes.columns:
            if column not in lanes.joins:
                self._texts[column] = self._column(column)
        for column in lanes.joins:
            joined = self._join(column)
            is_only_end = len(lanes.joins) == 1 and not (lanes.stores or lanes.loose)
            if is_only_end and lines and lines[-1].startswith(f"{joined} = "):
                joined = lines.pop().removeprefix(f"{joined} = ")
            self._assign("result", joined)
        for group in lanes.stores:
            lines.append(self._store(group))
        for column in lanes.loose_columns:
            self._assign("results", f"{self._texts[column]}.unbind({self._at})")
        return self._code

    def _fresh(self, stem: str) -> str:
        self._taken[stem] += 1
        return stem if self._taken[stem] == 1 else f"{stem}_{self._taken[stem]}"

    def _assign(self, stem: str, text: str) -> str:
        name = self._fresh(stem)
        self._code.lines.append(f"{name} = {text}")
        return name

    def _given(self, thing: Value | LaneColumn | tuple[int, ...], stem: str, meaning: str) -> str:
        if thing not in self._code.names:
            self._code.names[thing] = self._fresh(stem)
            self._code.legend.append(f"{self._code.names[thing]}: {meaning}")
        return self._code.names[thing]

    def _name(self, value: Value) -> str:
        if value in self._known:
            return self._code.names.setdefault(value, self._known[value])
        last = value.name.rpartition(".")[2]
        stem = "x" if value.is_floating else "mask" if value.dtype == "bool" else "index"
        stem = last if value.is_parameter and last.isidentifier() else stem
        return self._given(value, stem, f"{value.name or 'a tensor'}, {describe(value)}")

    def _column(self, column: LaneColumn) -> str:
        form, first, count = column.form, column.first, len(column.items)
        if isinstance(form, Shared):
            return self._name(first) if isinstance(first, Value) else literal(first)
        if isinstance(form, Numbers):
            return self._given(
                column, "numbers", f"a tensor of each iteration's number, {_some(column.items)}"
            )
        if isinstance(form, Stacked) and all(user.name == "lift_fresh" for user in first.users):
            return self._given(column, "numbers", "a tensor of what each iteration computes in Python")
        if isinstance(form, Stacked):
            stem = "stacked" if not first.is_parameter else "biases" if "bias" in first.name else "weights"
            what = f"{first.name} and its siblings" if first.name else f"the {count} operands"
            return self._given(column, stem, f"torch.stack of {what}, each {describe(first)}")
        if isinstance(form, Indexed):
            return self._indexed(form)
        if isinstance(form, Joined):
            return self._assign("y", self._inner_join(form))
        return self._packed(form, first)

    def _packed(self, pack: Packed, result: Value) -> str:
        op = pack.ops[0]
        if op.name == "lift_fresh":
            return self._texts[pack.args["self"]]
        if op.name == "broadcast_tensors":
            source = pack.args["tensors"][op.outputs.index(result)]
            text = self._calls.operand(source, result.ndim)
            fits = varies(source) and source.first.shape == result.shape
            return text if fits else f"{text}.expand{(len(pack.ops), *result.shape)}"
        if len(op.outputs) > 1:
            raise Unprintable
        return self._assign("y", self._calls.spell(pack))

    def _indexed(self, form: Indexed) -> str:
        return self._as_view(form) or _subscript(*self._source_and_index(form))

    def _as_view(self, form: Indexed) -> str | None:
        """Pieces at even distances along one dim."""
        base, axes = form.pieces[0]
        count = len(form.pieces)
        if form.rows is not None or form.indices or len(form.varying_dims) != 1:
            return None
        [along] = form.varying_dims
        start, length, step = axes[along]
        pitches = {b.axes[along].start - a.axes[along].start for a, b in pairwise(form.pieces)}
        if len(pitches) > 1 or step != 1 or (pitch := pitches.pop()) < 1:
            return None
        covered = Axis(start, count, pitch) if length is None else Axis(start, (count - 1) * pitch + length)
        index = _index_texts((*axes[:along], covered, *axes[along + 1 :]), base)
        text, dim = _subscript(self._name(base), index), sum(axis.length is not None for axis in axes[:along])
        if length == pitch:
            text += f".unflatten({dim}, ({count}, {length}))"
        elif length is not None:
            text += f".unfold({dim}, {length}, {pitch}).movedim(-1, {dim + 1})"
        return text if dim == self._at else f"{text}.movedim({dim}, 0)"

    def _source_and_index(self, form: Indexed) -> tuple[str, list[str]]:
        base, axes = form.pieces[0]
        index = _index_texts(axes, base)
        for dim in form.varying_dims:
            if axes[dim].length is not None:
                raise Unprintable
            starts = tuple(piece.axes[dim].start for piece in form.pieces)
            index[dim] = self._texts[form.indices[dim]] if dim in form.indices else self._index(starts)
        if form.rows is not None:
            in_step = form.rows == list(range(len(form.rows))) and not form.varying_dims
            return self._texts[form.source], [":" if in_step else self._index(tuple(form.rows)), *index]
        dims = form.varying_dims
        if not dims or not all(map(varies, form.indices.values())):
            raise Unprintable
        if any(axis.length is not None for axis in axes[: dims[0]]):
            if len(dims) > 1:
                raise Unprintable
            return f"{self._name(base)}.movedim({dims[0]}, 0)", [index.pop(dims[0]), *index]
        return self._name(base), index

    def _index(self, positions: tuple[int, ...]) -> str:
        """A tensor of each lane's position, which in nested loops counts up in a pattern."""
        if positions not in self._indices:
            size, count = max(positions) + 1, len(positions)
            inner = next((at for at, position in enumerate(positions) if position), count)
            outer = count // (size * inner) if inner else 0
            if outer and positions == tuple(at for at in range(size) for _ in range(inner)) * outer:
                repeats = f".repeat_interleave({inner})" * (inner > 1) + f".repeat({outer})" * (outer > 1)
                self._indices[positions] = self._assign("i", f"torch.arange({size}){repeats}")
            else:
                meaning = f"a tensor of each iteration's index, {_some(positions)}"
                self._indices[positions] = self._given(positions, "i", meaning)
        return self._indices[positions]

    def _inner_join(self, form: Joined) -> str:
        join = form.joins[0]
        parts = [part for part in form.parts if not _is_zero(part)]
        if len(parts) > 1 or not varies(parts[0]) or any(join.negated) or join.how == "cat":
            raise Unprintable
        text = f"{self._texts[parts[0]]}.unflatten(0, ({len(form.joins)}, -1))"
        if join.how == "sum":
            return f"{text}.sum(1)"
        return f"{text}.movedim(1, {join.dim + 1})" if join.dim else text

    def _join(self, column: LaneColumn) -> str:
        assert isinstance(column.form, Joined)
        join, texts = column.form.joins[0], []
        for part, group in zip(column.form.parts, join.groups, strict=True):
            text = self._texts[part]
            if len(group) > 1 and not varies(part):
                raise Unprintable
            if join.how == "sum":
                term = f"{text}.sum({self._at})" if len(group) > 1 else text
                texts += [] if _is_zero(part) else [f"{'-' if join.negated[group[0]] else '+'} {term}"]
            elif len(group) > 1:
                text += "" if self._at == join.dim else f".movedim({self._at}, {join.dim})"
                texts.append(text if join.how == "stack" else f"{text}.flatten({join.dim}, {join.dim + 1})")
            else:
                texts.append(f"{text}.unsqueeze({join.dim})" if join.how == "stack" else text)
        if join.how == "sum":
            return " ".join(texts).removeprefix("+ ")
        return texts[0] if len(texts) == 1 else f"torch.cat([{', '.join(texts)}], {join.dim})"

    def _store(self, group: Stores) -> str:
        target, is_number = group.target, not isinstance(group.source.first, Value)
        axes = target.pieces[0].axes
        source = self._calls.operand(group.source, sum(axis.length is not None for axis in axes))
        is_one_number = is_number and not varies(group.source)
        if (view := self._as_view(target)) is not None:
            return (
                f"{view}.{'fill_' if is_one_number and group.update == 'copy_' else group.update}({source})"
            )
        name, index = self._source_and_index(target)
        if group.update == "copy_":
            return f"{_subscript(name, index)} = {source}"
        leading = len(target.varying_dims)
        if (
            group.update != "add_"
            or target.varying_dims != list(range(leading))
            or set(index[leading:]) - {":"}
        ):
            raise Unprintable
        values = f"{name}.new_tensor({source})" if is_one_number else source
        return f"{name}.index_put_([{', '.join(index[:leading])}], {values}, accumulate=True)"


def _lane_dim(lanes: Lanes) -> int:
    """Chunks of the last dim that are only worked on along it need not be moved to the front."""
    first = lanes.indexed[0][0].pieces[0].base if lanes.indexed else None
    inner = [column for column in lanes.columns if column not in lanes.joins]
    if (
        first is None
        or lanes.stores
        or any(isinstance(each.form, (Stacked, Numbers, Joined)) for each in inner)
    ):
        return 0
    last = first.ndim - 1
    for form, views in lanes.indexed:
        starts = [piece.axes[-1].start for piece in form.pieces]
        if form.varying_dims != [last] or {form.pieces[0].base.ndim, views[0].ndim} != {first.ndim}:
            return 0
        if form.rows is not None or starts != sorted(set(starts)):
            return 0
    for pack in lanes.packs:
        op, name = pack.ops[0], kind(pack.ops[0])
        dim = op.args.get("dim")
        on_last = dim in (-1, last, [-1], [last]) and name not in ("cat", "stack", "cosine_similarity")
        if name in ("layer_norm", "rms_norm"):
            on_last = len(op.args["normalized_shape"]) == 1
        if op.output.ndim != first.ndim or not (
            on_last or name in ELEMENTWISE or name in ("linear", "dropout")
        ):
            return 0
        shared = [
            given.first for given in pack.args.values() if isinstance(given, LaneColumn) and not varies(given)
        ]
        if name != "linear" and any(value.ndim > 1 for value in shared):
            return 0
    return last


def _is_zero(start: LaneColumn) -> bool:
    """A sum that starts from a number that was not recorded is Python's `sum`, as a rule."""
    return not varies(start) and (isinstance(start.first, UnknownNumber) or start.first == 0)


def _some(numbers: tuple[float, ...]) -> str:
    return f"{', '.join(f'{number:.4g}' for number in numbers[:3])}, ..."


def _subscript(name: str, index: list[str]) -> str:
    while index and index[-1] == ":":
        index = index[:-1]
    return f"{name}[{', '.join(index)}]" if index else name


def _index_texts(axes: tuple[Axis, ...], base: Value) -> list[str]:
    texts = []
    for (start, length, step), size in zip(axes, base.shape, strict=True):
        if length is None:
            texts.append("" if isinstance(start, Value) else str(start))
        else:
            end = start + (length - 1) * step + 1
            texts.append(f"{start or ''}:{end if end + step <= size else ''}" + f":{step}" * (step > 1))
    return texts
