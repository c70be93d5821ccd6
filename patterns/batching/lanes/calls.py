"""One op for all lanes at once, as the Python that a person would write."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from string import ascii_letters
from typing import Any

from torchtidy.graph.families import CASTS, MATMULS, RESHAPES, TRANSPOSES
from torchtidy.graph.ops import Op, UnknownNumber
from torchtidy.graph.regions import kind, permutation

from ..columns import LaneColumn, Packed, Shared
from .numerics import ELEMENTWISE_LOSSES

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_METHODS = frozenset(
    {"abs", "clamp", "clamp_max", "clamp_min", "clone", "contiguous", "cos", "detach", "exp", "log", "log1p"}
    | {"masked_fill", "maximum", "minimum", "neg", "reciprocal", "relu", "rsqrt", "sigmoid", "sign", "sin"}
    | {"sqrt", "square", "tanh"}
)
_ACTIVATIONS = frozenset({"elu", "gelu", "leaky_relu", "mish", "silu", "softplus"})
ELEMENTWISE = frozenset({*_OPERATORS, *_METHODS, *_ACTIVATIONS})
_REDUCTIONS = frozenset(
    {"amax", "amin", "argmax", "argmin", "cumsum", "log_softmax", "logsumexp", "mean", "softmax", "sum"}
    | {"linalg_vector_norm", "max", "min", "std", "var"}
)
_ON_LAST_DIMS = {"linear": 3, "layer_norm": 5, "rms_norm": 4, "dropout": 3}  # and the arguments they take
_ON_SAMPLES = {"adaptive_avg_pool2d": 2, "avg_pool2d": 7, "max_pool2d": 6, "group_norm": 5}
_ON_SAMPLES |= {"conv1d": 7, "conv2d": 7, "conv3d": 7}
_SETTINGS = ("alpha", "approximate", "beta", "delta", "negative_slope", "threshold", "label_smoothing")
_USUAL = (None, "none", 0.0)


class Unprintable(Exception):
    """The lanes need something that has no short spelling."""


def varies(given: Any) -> bool:
    return isinstance(given, LaneColumn) and not isinstance(given.form, Shared)


def literal(given: Any) -> str:
    if isinstance(given, UnknownNumber):
        return "number"
    if isinstance(given, list):
        if any(isinstance(item, LaneColumn) for item in given):
            raise Unprintable
        return repr(tuple(given))
    return f'float("{given}")' if isinstance(given, float) and not isfinite(given) else repr(given)


class Calls:
    """Spells ops whose operands already have a text."""

    def __init__(self, texts: Mapping[LaneColumn, str]) -> None:
        self._texts = texts

    def operand(self, given: Any, rank: int = 0) -> str:
        """With `rank`, a column is made to broadcast against lanes of that many dims."""
        if not isinstance(given, LaneColumn):
            return literal(given)
        missing = rank - getattr(given.first, "ndim", 0) if varies(given) else 0
        return self._texts[given] + (f"[:{', None' * missing}]" if missing > 0 else "")

    def in_every_lane(self, column: LaneColumn) -> str:
        return self.operand(column) + f".expand{(len(column.items), *column.first.shape)}" * (
            not varies(column)
        )

    def spell(self, pack: Packed) -> str:
        op, args = pack.ops[0], list(pack.args.values())
        name, rank, count = kind(op), op.output.ndim, len(pack.ops)
        if name in ELEMENTWISE or name == "rsub":
            return self._elementwise(op, pack.args)
        if name in MATMULS or name in ("dot", "mv"):
            return self._product(op, args[0], args[1])
        if name == "outer":
            return f"{self.operand(args[0])}[..., None] * {self.operand(args[1])}[..., None, :]"
        if name == "einsum":
            return self._einsum(args[0], args[1])
        if name == "linear" and varies(args[1]):
            return self._sibling_linears(op, *args)
        if name == "layer_norm" and varies(args[2]) and varies(args[3]):
            normed = f"F.layer_norm({self.operand(args[0])}, {literal(args[1])}, eps={args[4]})"
            return f"{normed} * {self.operand(args[2], rank)} + {self.operand(args[3], rank)}"
        if name in ("cat", "stack"):
            return f"torch.{name}([{', '.join(map(self.in_every_lane, args[0]))}], {args[1] % rank + 1})"
        if name == "cosine_similarity":
            x1, x2 = (self.operand(given, rank + 1) for given in args[:2])
            return f"F.cosine_similarity({x1}, {x2}, dim={args[2] % (rank + 1) + 1})"
        if name in ELEMENTWISE_LOSSES or name == "cross_entropy_loss":
            return self._loss(op, args[0], args[1], count)
        if name == "scaled_dot_product_attention" and args[3] is None and all(map(varies, args[:3])):
            settings = [
                f"{key}={op.args[key]}" for key in ("dropout_p", "is_causal", "scale") if op.args[key]
            ]
            return f"F.{name}({', '.join([*map(self.operand, args[:3]), *settings])})"
        if name == "expand_as" and varies(args[0]):
            return f"{self.operand(args[0], rank)}.expand{(count, *op.output.shape)}"
        if not varies(args[0]) or any(map(varies, args[1:])):
            raise Unprintable
        return self._on_one(op, args, count)

    def _elementwise(self, op: Op, args: dict[str, Any]) -> str:
        name, given = kind(op), (each for key, each in args.items() if key != "memory_format")
        first, *rest = (self.operand(each, op.output.ndim) for each in given)
        if name in _ACTIVATIONS:
            return f"F.{name}({', '.join([first, *_settings(op)])})"
        if name in _METHODS:
            return f"{first}.{name}({', '.join(rest)})"
        if op.args.get("alpha", 1) != 1 or op.args.get("rounding_mode"):
            raise Unprintable
        return f"{rest[0]} - {first}" if name == "rsub" else f"{first} {_OPERATORS[name]} {rest[0]}"

    def _on_one(self, op: Op, args: list[Any], count: int) -> str:
        name, rank, source = kind(op), op.inputs[0].ndim, self.operand(args[0])
        if name in _ON_LAST_DIMS:
            return f"F.{name}({', '.join(map(self.operand, args[: _ON_LAST_DIMS[name]]))})"
        if name in _ON_SAMPLES and (not name.startswith("conv") or rank == op.args["weight"].ndim):
            rest = ", ".join(map(self.operand, args[1 : _ON_SAMPLES[name]]))
            return f"F.{name}({source}.flatten(0, 1), {rest}).unflatten(0, ({count}, -1))"
        if name in RESHAPES and op.overload != "dtype":
            return f"{source}.reshape({', '.join(map(str, (count, *op.output.shape)))})"
        if name in TRANSPOSES:
            order = permutation(op)
            if order == [*range(rank - 2), rank - 1, rank - 2]:
                return f"{source}.mT"
            return f"{source}.permute{(0, *(dim + 1 for dim in order))}"
        if name in CASTS and op.output.device == op.inputs[0].device:
            return f"{source}.to(torch.{op.output.dtype})"
        if name in _REDUCTIONS and rank and op.args.get("dtype") is None:
            return _reduction(op, source, rank)
        raise Unprintable

    def _loss(self, op: Op, guess: LaneColumn, truth: LaneColumn, count: int) -> str:
        settings = [*map(self.in_every_lane, (guess, truth)), 'reduction="none"', *_settings(op)]
        if len(op.inputs) > 2 or op.args.get("log_target"):
            raise Unprintable
        name = op.name
        if name == "cross_entropy_loss":
            if op.args["ignore_index"] != -100:
                raise Unprintable
            name = "cross_entropy"
            settings[:2] = [text + ".flatten(0, 1)" * (guess.first.ndim > 1) for text in settings[:2]]
        losses = f"F.{name}({', '.join(settings)})"
        if op.args["reduction"] == 0:
            return f"{losses}.reshape{(count, *op.output.shape)}"
        return f"{losses}.reshape({count}, -1).{'mean' if op.args['reduction'] == 1 else 'sum'}(1)"

    def _product(self, op: Op, left: LaneColumn, right: LaneColumn) -> str:
        ranks = left.first.ndim, right.first.ndim
        if not varies(right) and ranks[1] <= 2:
            return f"{self.operand(left)} @ {self.operand(right)}"
        if ranks == (1, 1):
            return f"({self.operand(left)} * {self.operand(right)}).sum(-1)"
        if ranks == (2, 1) and not varies(left):
            return f"{self.operand(right)} @ {self.operand(left)}.T"
        if ranks == (2, 1):
            return f"({self.operand(left)} @ {self.operand(right)}[..., None]).squeeze(-1)"
        if ranks == (1, 2):
            return f"({self.operand(left)}[..., None, :] @ {self.operand(right)}).squeeze(-2)"
        if 1 in ranks:
            raise Unprintable
        return f"{self.operand(left, op.output.ndim)} @ {self.operand(right, op.output.ndim)}"

    def _einsum(self, equation: str, operands: list[LaneColumn]) -> str:
        batched = batched_equation(equation, list(map(varies, operands)))
        if batched is None:
            raise Unprintable
        return f'torch.einsum("{batched}", {", ".join(map(self.operand, operands))})'

    def _sibling_linears(
        self, op: Op, source: LaneColumn, weight: LaneColumn, bias: LaneColumn | None
    ) -> str:
        rows, weights = self.operand(source), self.operand(weight)
        if bias is not None and not varies(bias):
            raise Unprintable
        if not varies(source):
            biases = "" if bias is None else f", {self.operand(bias)}.flatten()"
            wide = f"F.linear({rows}, {weights}.flatten(0, 1){biases})"
            return f"{wide}.unflatten(-1, ({len(weight.items)}, -1)).movedim(-2, 0)"
        if source.first.ndim == 2 and bias is not None:
            return f"torch.baddbmm({self.operand(bias)}[:, None], {rows}, {weights}.mT)"
        product = f'torch.einsum("n...i,noi->n...o", {rows}, {weights})'
        return product if bias is None else f"{product} + {self.operand(bias, op.output.ndim)}"


def batched_equation(equation: str, batched: list[bool]) -> str | None:
    """An einsum's equation with a letter for the lanes, on the result and on the operands that have them."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    lane = next((letter for letter in "n" + ascii_letters if letter not in operands), None)
    if not arrow or lane is None:
        return None
    terms = (lane * has_lanes + term for term, has_lanes in zip(operands.split(","), batched, strict=True))
    return f"{','.join(terms)}->{lane}{result}"


def _settings(op: Op) -> list[str]:
    return [f"{key}={op.args[key]!r}" for key in _SETTINGS if op.args.get(key) not in _USUAL]


def _reduction(op: Op, source: str, rank: int) -> str:
    name, given = kind(op), op.args.get("dim")
    dims = [dim % rank - rank for dim in ([given] if isinstance(given, int) else given or range(rank))]
    if len(op.inputs) > 1 or (len(dims) > 1 and name.startswith("arg")):
        raise Unprintable
    settings = f"dim={dims[0] if len(dims) == 1 else tuple(dims)}"
    if op.args.get("keepdim"):
        settings += ", keepdim=True"
    if op.args.get("unbiased") is False or op.args.get("correction") not in (None, 1):
        settings += f", correction={op.args.get('correction') or 0}"
    if name == "linalg_vector_norm":
        return f"torch.linalg.vector_norm({source}, {literal(op.args['ord'])}, {settings})"
    return f"{source}.{'a' + name if name in ('max', 'min') else name}({settings})"
