"""Reads the arithmetic that follows a tensor as polynomials in that tensor.

Functions are reduced to a few: `sigmoid` and `1 / (1 + exp(-z))` become `tanh`, and `var`, `std`, `sum` and
`norm` become means of powers.
"""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import prod, sqrt
from typing import Any

from torchtidy.graph.families import CASTS
from torchtidy.graph.literals import POWERS, literal
from torchtidy.graph.ops import Op, UnknownNumber, Value
from torchtidy.graph.regions import data_inputs, in_order, is_number, is_plain_cast, kind, operand

from .polynomial import Assumed, Polynomial, monomial

# No formula that we know is longer, and the limits keep a search linear in the size of the graph.
_MAX_OPS = 48
_MAX_TERMS = 12

_REDUCTIONS = frozenset({"mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm"})
_FUNCTIONS = frozenset({"tanh", "erf", "erfc", "exp", "sigmoid", "special_ndtr"})
_BINARY = frozenset({"add", "sub", "rsub", "mul", "div"})
_SHAPING = frozenset({"unsqueeze", "expand", "expand_as"})
ARITHMETIC = frozenset({*POWERS, *_REDUCTIONS, *_FUNCTIONS, *_BINARY, *_SHAPING, *CASTS, "neg", "pow"})


@dataclass(frozen=True)
class Function:
    """`tanh`, `erf` or `exp` of a polynomial; or "group", the polynomial itself, to be raised to a power."""

    function: str
    argument: Polynomial


@dataclass(frozen=True)
class PowerMean:
    """The mean over `dims` of a power of the source."""

    power: float
    dims: tuple[int, ...]


@dataclass(frozen=True)
class _Reading:
    polynomial: Polynomial
    # The dims that a reduction removed, so that it no longer lines up with the source.
    dropped: tuple[int, ...] = ()


class _Unreadable(Exception):
    pass


class Algebra:
    """What is computed from `source`. Other tensors enter as atoms."""

    def __init__(self, source: Value) -> None:
        self.source = source
        self.assumed: Assumed = {}
        self._literals: dict[Value, float | UnknownNumber] = {}
        self._readings = {source: _Reading(Polynomial.of(source))}

    def follow(self) -> Iterator[Value]:
        """Each value of the source's shape that arithmetic makes of it, in order."""
        pending = {op.index: op for op in self.source.users[:_MAX_OPS]}
        queue = sorted(pending)
        for _ in range(_MAX_OPS):
            if not queue:
                return
            op = pending[heapq.heappop(queue)]
            for value, reading in zip(op.outputs, self._try(op), strict=False):
                self._readings[value] = reading
                for reader in value.users[:_MAX_OPS]:
                    if reader.index not in pending:
                        pending[reader.index] = reader
                        heapq.heappush(queue, reader.index)
                if value.shape == self.source.shape and not reading.dropped:
                    yield value

    def polynomial(self, value: Value) -> Polynomial:
        return self._readings[value].polynomial

    def ops_behind(self, result: Value) -> list[Op]:
        found: set[Op] = set()
        pending = [result]
        while pending:
            value = pending.pop()
            if value is not self.source and value in self._readings and value.producer not in found:
                assert value.producer is not None
                found.add(value.producer)
                pending += data_inputs(value.producer)
        return in_order(found)

    def _try(self, op: Op) -> list[_Reading]:
        if kind(op) not in ARITHMETIC or op.opaque or not op.outputs or not op.output.is_floating:
            return []
        try:
            readings = self._reduce(op) if kind(op) in _REDUCTIONS else [self._pointwise(op)]
        except (_Unreadable, OverflowError, ZeroDivisionError):
            return []
        return readings if all(len(reading.polynomial.terms) <= _MAX_TERMS for reading in readings) else []

    def _read(self, argument: Any) -> _Reading:
        if isinstance(argument, Value) and argument in self._readings:
            return self._readings[argument]
        if isinstance(argument, Value) and (number := literal(argument)) is not None:
            return _Reading(Polynomial.of(self._literals.setdefault(argument, number)))
        if is_number(argument) or isinstance(argument, Value):
            return _Reading(Polynomial.of(argument))
        raise _Unreadable

    def _pointwise(self, op: Op) -> _Reading:
        name, first = kind(op), self._read(operand(op))
        if name in _BINARY:
            return self._binary(op, first, self._read(op.args["other"]))
        if operand(op) not in self._readings:
            raise _Unreadable
        if name == "unsqueeze":
            if first.dropped != (op.args["dim"] % op.output.ndim,):
                raise _Unreadable
            return _Reading(first.polynomial)
        if name in _SHAPING and not first.dropped and op.output.shape == self.source.shape:
            return first
        if is_plain_cast(op):
            return first
        return replace(first, polynomial=self._unary(op, first.polynomial))

    def _binary(self, op: Op, left: _Reading, right: _Reading) -> _Reading:
        tensors = [side for side in (left, right) if not all(map(_is_scalar, side.polynomial.atoms))]
        if len({side.dropped for side in tensors}) > 1 or op.args.get("rounding_mode") is not None:
            raise _Unreadable
        a, b, name = left.polynomial, right.polynomial, kind(op)
        if name == "mul":
            result = a * b
        elif name == "div":
            result = a * self._power(b, -1)
        else:
            a, b = (b, a) if name == "rsub" else (a, b)
            b = b * self._read(op.args.get("alpha", 1)).polynomial
            result = a + b if name == "add" else a - b
        return _Reading(result, left.dropped or right.dropped)

    def _unary(self, op: Op, z: Polynomial) -> Polynomial:
        name = kind(op)
        if name == "neg":
            return z * -1
        if name in POWERS or name == "pow":
            return self._power(z, POWERS.get(name, op.args.get("exponent")))
        if name == "sigmoid":
            return _sigmoid(z)
        if name == "special_ndtr":
            return (_odd("erf", z * sqrt(0.5)) + 1) * 0.5
        if name == "erfc":
            return _odd("erf", z) * -1 + 1
        if name == "exp":
            return Polynomial.of(Function("exp", z))
        if name in ("tanh", "erf"):
            return _odd(name, z)
        raise _Unreadable

    def _power(self, base: Polynomial, exponent: Any) -> Polynomial:
        if not isinstance(exponent, (int, float)):
            raise _Unreadable
        if exponent == 2 and (radicand := _radicand(base)) is not None:
            return radicand
        if exponent in (1, 2, 3):
            return prod([base] * int(exponent), start=Polynomial.of(1))
        if len(base.terms) == 1:
            ((factors, coefficient),) = base.terms
            # (x ** 2) ** 0.5 is not x.
            if float(exponent).is_integer() or (coefficient > 0 and all(_is_positive(a) for a, _ in factors)):
                raised = monomial((atom, power * exponent) for atom, power in factors)
                return Polynomial.sum([(raised, coefficient**exponent)])
        if exponent == -1 and (z := self._logistic_exponent(base)) is not None:
            return _sigmoid(z * -1)
        return Polynomial.of(Function("group", base), exponent)

    def _logistic_exponent(self, base: Polynomial) -> Polynomial | None:
        """The z of `1 + exp(z)`."""
        for atom in base.atoms:
            if isinstance(atom, Function) and atom.function == "exp":
                rest = base - Polynomial.of(atom)
                for unknown in rest.atoms:
                    if isinstance(unknown, UnknownNumber) and rest == Polynomial.of(unknown):
                        self.assumed[unknown] = 1.0
                        return atom.argument
                if rest == Polynomial.of(1):
                    return atom.argument
        return None

    def _reduce(self, op: Op) -> list[_Reading]:
        name, value, dim = kind(op), operand(op), op.args.get("dim")
        reading = self._read(value)
        if reading.dropped or value.shape != self.source.shape or not value.ndim or dim is None:
            raise _Unreadable
        dims = tuple(sorted(d % value.ndim for d in ([dim] if isinstance(dim, int) else dim)))
        count = prod(value.shape[d] for d in dims)
        is_counted = name != "mean" and op.args.get("correction", op.args.get("unbiased")) != 0
        if not dims or count in (0, 1) or (is_counted and not isinstance(count, int)):
            raise _Unreadable
        z = reading.polynomial
        mean = self._mean(z, dims)
        if name in ("mean", "sum"):
            results = [mean * (count if name == "sum" else 1)]
        elif "norm" in name:
            if op.args.get("p", op.args.get("ord")) not in (2, None):
                raise _Unreadable
            results = [self._power(self._mean(z * z, dims) * count, 0.5)]
        else:
            correction = op.args.get("correction", op.args.get("unbiased"))
            lost = 1 if correction is None else correction
            variance = (self._mean(z * z, dims) - mean * mean) * (count / (count - lost) if lost else 1)
            results = [self._power(variance, 0.5) if name.startswith("std") else variance, mean]
        return [_Reading(result, () if op.args.get("keepdim") else dims) for result in results]

    def _mean(self, z: Polynomial, dims: tuple[int, ...]) -> Polynomial:
        def averaged(atom: Hashable, power: float) -> tuple[Hashable, float]:
            if atom is self.source:
                return PowerMean(power, dims), 1
            if isinstance(atom, UnknownNumber) or (isinstance(atom, PowerMean) and atom.dims == dims):
                return atom, power
            raise _Unreadable

        return Polynomial.sum(
            (monomial(averaged(*factor) for factor in factors), coefficient)
            for factors, coefficient in z.terms
        )


def _is_scalar(atom: Hashable) -> bool:
    return isinstance(atom, UnknownNumber) or (isinstance(atom, Value) and atom.is_number)


def _radicand(root: Polynomial) -> Polynomial | None:
    for atom in root.atoms:
        if isinstance(atom, Function) and atom.function == "group" and root == Polynomial.of(atom, 0.5):
            return atom.argument
    return None


def _is_positive(atom: Hashable) -> bool:
    if isinstance(atom, Function):
        return atom.function == "exp"
    return isinstance(atom, UnknownNumber)


def _odd(function: str, z: Polynomial) -> Polynomial:
    """An odd function, with the sign moved out of its argument."""
    sign = -1 if all(coefficient < 0 for _, coefficient in z.terms) else 1
    return Polynomial.of(Function(function, z * sign)) * sign


def _sigmoid(z: Polynomial) -> Polynomial:
    return (_odd("tanh", z * 0.5) + 1) * 0.5


def sources_of(anchor: Op) -> Iterator[Value]:
    """The tensors that arithmetic leads from to the anchor, latest first, that are read more than once."""
    pending, seen = list(dict.fromkeys(anchor.inputs)), set(anchor.inputs)
    for _ in range(_MAX_OPS // 3):
        if not pending:
            return
        pending.sort(key=lambda value: -1 if value.producer is None else value.producer.index)
        value = pending.pop()
        if value.is_floating and value.ndim and len(value.users) > 1:
            yield value
        if value.producer is not None and kind(value.producer) in ARITHMETIC:
            behind = [other for other in dict.fromkeys(value.producer.inputs) if other not in seen]
            pending += behind
            seen.update(behind)
