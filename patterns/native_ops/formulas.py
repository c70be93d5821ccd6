"""Activations and normalisations written out in arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from math import isclose, pi, prod, sqrt
from typing import Literal

from torchtidy.graph.ops import Graph, Op, UnknownNumber, Value
from torchtidy.graph.regions import in_order, is_sealed, kind, sole_reader

from .algebra import Algebra, Function, PowerMean, sources_of
from .polynomial import (
    ONE,
    Assumed,
    Monomial,
    Polynomial,
    evaluate,
    monomial,
    solve,
)

# Each activation is x / 2 * (1 + f(z)). These are f, and the coefficients of z by power of x.
_ACTIVATIONS: dict[str, tuple[str, dict[int, float]]] = {
    "gelu": ("erf", {1: sqrt(0.5)}),
    "gelu_tanh": ("tanh", {1: sqrt(2 / pi), 3: sqrt(2 / pi) * 0.044715}),
    "silu": ("tanh", {1: 0.5}),
}
_ROUNDED = 2e-3  # a constant this near is the same constant, typed with few digits
_USUAL_EPS = 1e-5


@dataclass(eq=False, kw_only=True)
class HandWritten:
    """Small ops that add up to one native op."""

    ops: list[Op]
    anchor: Op  # the op that tells most about the formula
    result: Value
    assumed: Assumed = field(default_factory=dict)
    differs: str = ""  # why the native op, though it does the same job, does not give close results
    idle: list[Op] = field(default_factory=list)  # other readers of an intermediate, whose result goes unused

    @property
    def borrowers(self) -> list[Op]:
        """The other ops that take a shape or a dtype from an intermediate, as `ones_like(scores)` does."""
        inner = (value for op in self.ops for value in op.outputs if value is not self.result)
        return in_order({user for value in inner for user in value.users}.difference(self.ops, self.idle))


@dataclass(eq=False, kw_only=True)
class Formula(HandWritten):
    """The result is `native(source) * gain * prod(factors)`."""

    source: Value
    gain: float = 1.0
    factors: tuple[Value, ...] = ()

    @property
    def leftover(self) -> int:
        return len(self.factors) + (self.gain != 1)


@dataclass(eq=False, kw_only=True)
class Activation(Formula):
    function: str  # "gelu", "gelu_tanh" or "silu"


@dataclass(eq=False, kw_only=True)
class Norm(Formula):
    """The gain applies before the bias."""

    function: Literal["layer_norm", "rms_norm"]
    dims: tuple[int, ...]
    eps: float | Value  # a value where it is known only at run time
    weight: Value | None = None
    bias: Value | None = None

    @property
    def shape(self) -> list[int]:
        return [self.source.shape[dim] for dim in self.dims]

    @property
    def is_trailing(self) -> bool:
        return self.dims[0] == self.source.ndim - len(self.dims)


_Recogniser = Callable[[Algebra, Op, Value], Formula | None]


def find_formulas(graph: Graph) -> Iterator[Formula]:
    taken: set[Op] = set()
    for op in graph.ops:
        if op in taken or op.phase == "backward":
            continue
        for recognise in _recognisers(op):
            formula = _around(graph, op, recognise)
            if formula is not None and taken.isdisjoint(formula.ops):
                taken.update(formula.ops)
                yield formula
                break


def _recognisers(op: Op) -> list[_Recogniser]:
    name = kind(op)
    if name in ("tanh", "erf", "erfc", "sigmoid", "exp", "special_ndtr"):
        return [_activation]
    if name in ("sqrt", "rsqrt", "std", "std_mean", "norm", "linalg_vector_norm") or (
        name == "pow" and op.args.get("exponent") in (0.5, -0.5)
    ):
        # Layer norm first, since it is the RMS norm of the centred tensor.
        return [partial(_norm, centred=True), partial(_norm, centred=False)] if op.phase == "forward" else []
    return []


def _around(graph: Graph, anchor: Op, recognise: _Recogniser) -> Formula | None:
    for source in sources_of(anchor):
        algebra = Algebra(source)
        found: Formula | None = None
        for value in algebra.follow():
            # A formula grows while that leaves no more to do: x * (1 + erf(z)) takes in its * 0.5.
            if found and (
                sole_reader(found.result) is not value.producer or value.dtype != found.result.dtype
            ):
                continue
            formula = recognise(algebra, anchor, value)
            if formula is None or anchor not in formula.ops or not is_sealed(graph, formula.ops, value):
                continue
            if found is None or formula.leftover <= found.leftover:
                found = formula
        if found is not None:
            return found
    return None


def _activation(algebra: Algebra, anchor: Op, result: Value) -> Activation | None:
    x, terms = algebra.source, algebra.polynomial(result).by_variables()
    if len(terms) != 2:
        return None
    plain, gated = sorted(terms, key=len)
    factors = _factors(plain, {(x, 1)})
    if factors is None or not plain < gated or len(gated - plain) != 1:
        return None
    ((call, power),) = gated - plain
    if not isinstance(call, Function) or power != 1:
        return None
    inner = call.argument.by_variables()
    for function, (outer, coefficients) in _ACTIVATIONS.items():
        wanted = {monomial([(x, degree)]): number for degree, number in coefficients.items()}
        if call.function != outer or wanted.keys() != inner.keys():
            continue
        if function == "silu" and any(isinstance(atom, UnknownNumber) for atom in call.argument.atoms):
            continue  # x * sigmoid(1.702 * x) is another function
        assumed = dict(algebra.assumed)
        if not solve([(terms[gated], 0.5), *((inner[key], wanted[key]) for key in wanted)], assumed):
            continue
        half = evaluate(terms[gated], assumed)
        if not solve([(terms[plain], half)], assumed) or not _same(evaluate(terms[plain], assumed), half):
            continue
        error = max(abs(evaluate(inner[key], assumed) / wanted[key] - 1) for key in wanted)
        if error > _ROUNDED:
            continue
        ops = algebra.ops_behind(result)
        is_close = error <= (1e-8 if result.dtype == "float64" else 5e-6)
        return Activation(
            ops=ops,
            anchor=anchor,
            result=result,
            assumed=_complete(assumed, ops),
            differs="" if is_close else "its constants are rounded, and the native op's are not",
            source=x,
            gain=_tidy(2 * half),
            factors=factors,
            function=function,
        )
    return None


def _norm(algebra: Algebra, anchor: Op, result: Value, *, centred: bool) -> Norm | None:
    x, terms = algebra.source, algebra.polynomial(result).by_variables()
    main = [key for key in terms if (x, 1) in key]
    roots = [factor for key in main for factor in key if isinstance(factor[0], Function)]
    if len(main) != 1 or len(roots) != 1:
        return None
    assumed: Assumed = {}
    factors = _factors(main[0], {(x, 1), roots[0]})
    spread = _spread(*roots[0], centred=centred, assumed=assumed)
    if factors is None or spread is None:
        return None
    coefficient = terms.pop(main[0])
    if centred:
        shift = terms.pop(main[0] - {(x, 1)} | {(PowerMean(1, spread.dims), 1)}, None)
        if shift is None or not solve([(coefficient, spread.scale)], assumed):
            return None
        opposite = -evaluate(coefficient, assumed)
        if not solve([(shift, opposite)], assumed) or not _same(evaluate(shift, assumed), opposite):
            return None
    elif not solve([(coefficient, spread.scale)], assumed):
        return None

    count = prod(x.shape[dim] for dim in spread.dims)
    gain = _tidy(evaluate(coefficient, assumed) / spread.scale)
    # An unbiased variance is a layer norm with a gain. With any other gain it is, say, a unit vector.
    if gain != 1 and not (centred and isinstance(count, int) and _same(gain, sqrt(1 - 1 / count))):
        return None
    ops = algebra.ops_behind(result)
    norm = Norm(
        ops=ops,
        anchor=anchor,
        result=result,
        assumed=_complete(assumed, ops),
        differs="it adds eps after the square root, and the native op before" if spread.eps_outside else "",
        source=x,
        gain=gain,
        factors=factors,
        function="layer_norm" if centred else "rms_norm",
        dims=spread.dims,
        eps=spread.eps,
    )
    if not norm.is_trailing and (not centred or spread.dims != (1,)):
        return None
    return norm if _take_affine(norm, terms) else None


def _take_affine(norm: Norm, other_terms: dict[Monomial, Polynomial]) -> bool:
    """Find the weight among the factors, and the bias in the other terms, which may hold nothing else."""
    after = (1,) * (norm.source.ndim - 1 - norm.dims[-1])

    def fits(value: Value) -> bool:
        expected = (*norm.shape, *after)
        return (
            value.dtype == norm.result.dtype and value.shape == (1,) * (value.ndim - len(expected)) + expected
        )

    norm.weight = next(filter(fits, norm.factors), None)
    norm.factors = tuple(factor for factor in norm.factors if factor is not norm.weight)
    if not other_terms:
        return True
    key, coefficient = other_terms.popitem()
    biases = _factors(key, set()) or ()
    if other_terms or norm.factors or norm.function != "layer_norm" or coefficient != Polynomial.of(1):
        return False
    norm.bias = biases[0] if len(biases) == 1 and fits(biases[0]) else None
    return norm.bias is not None


@dataclass
class _Spread:
    """A divisor `scale * sqrt(variance + eps)`."""

    dims: tuple[int, ...]
    scale: float
    eps: float | Value
    eps_outside: bool = False


def _spread(atom: Hashable, power: float, *, centred: bool, assumed: Assumed) -> _Spread | None:
    if not isinstance(atom, Function) or atom.function != "group":
        return None
    terms = atom.argument.by_variables()
    constant = terms.pop(ONE, Polynomial.of(0))
    if not solve([(constant, _USUAL_EPS)], assumed) or (eps := evaluate(constant, assumed)) < 0:
        return None
    if power == -1 and len(terms) == 1:
        key, coefficient = terms.popitem()
        root, exponent = next(iter(key))
        inner = _spread(root, -exponent, centred=centred, assumed=assumed) if len(key) == 1 else None
        if inner is None or not solve([(coefficient, 1 / inner.scale)], assumed):
            return None
        return _Spread(inner.dims, inner.scale * evaluate(coefficient, assumed), eps, eps_outside=True)
    number = next((atom for atom in atom.argument.atoms if isinstance(atom, Value) and atom.is_number), None)
    if number is not None and (eps or terms.pop(monomial([(number, 1)]), None) != Polynomial.of(1)):
        return None
    dims = next((atom.dims for atom in atom.argument.atoms if isinstance(atom, PowerMean)), None)
    if power != -0.5 or dims is None:
        return None
    signs = {monomial([(PowerMean(2, dims), 1)]): 1}
    if centred:
        signs[monomial([(PowerMean(1, dims), 2)])] = -1
    if signs.keys() != terms.keys():
        return None
    if not solve([(terms[key], sign) for key, sign in signs.items()], assumed):
        return None
    scales = [evaluate(terms[key], assumed) * sign for key, sign in signs.items()]
    if scales[0] <= 0 or not _same(scales[0], scales[-1]):
        return None
    if number is not None:
        return _Spread(dims, 1.0, number) if _same(scales[0], 1) else None
    return _Spread(dims, sqrt(scales[0]), eps / scales[0])


def _factors(key: Monomial, expected: set[tuple[Hashable, float]]) -> tuple[Value, ...] | None:
    """The other tensors that multiply the expected atoms."""
    tensors = [
        atom
        for atom, power in key - expected
        if isinstance(atom, Value) and power == 1 and not atom.is_number
    ]
    if not expected <= key or len(tensors) != len(key) - len(expected) or len(tensors) > 1:
        return None
    return tuple(tensors)


def _complete(assumed: Assumed, ops: list[Op]) -> Assumed:
    """With a value for each unknown number of these ops, also where it cancels."""
    arguments = (argument for op in ops for argument in op.args.values())
    return {number: 1.0 for number in arguments if isinstance(number, UnknownNumber)} | assumed


def _same(a: float, b: float) -> bool:
    return isclose(a, b, rel_tol=1e-12)


def _tidy(gain: float) -> float:
    return 1.0 if _same(gain, 1) else gain
