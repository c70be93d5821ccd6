"""Sums of products in one normal form, so that every way to write a formula compares equal.

An atom is anything hashable: a tensor, a number that was not recorded, or a function of another polynomial.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from math import isclose, prod
from typing import TypeAlias

from torchtidy.graph.ops import UnknownNumber

Monomial: TypeAlias = frozenset[tuple[Hashable, float]]  # atoms and their powers
Assumed: TypeAlias = dict[UnknownNumber, float]

ONE: Monomial = frozenset()


def monomial(factors: Iterable[tuple[Hashable, float]]) -> Monomial:
    powers: dict[Hashable, float] = {}
    for atom, power in factors:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset((atom, power) for atom, power in powers.items() if power)


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, float]]  # each with its coefficient

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
        totals: dict[Monomial, float] = {}
        for factors, coefficient in terms:
            so_far = totals.get(factors, 0.0)
            totals[factors] = 0.0 if isclose(so_far, -coefficient, rel_tol=1e-14) else so_far + coefficient
        return Polynomial(frozenset(term for term in totals.items() if term[1]))

    @staticmethod
    def of(atom: Hashable, power: float = 1) -> Polynomial:
        if isinstance(atom, (int, float)):
            return Polynomial.sum([(ONE, float(atom) ** power)])
        return Polynomial.sum([(monomial([(atom, power)]), 1.0)])

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial.sum([*self.terms, *_polynomial(other).terms])

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self + _polynomial(other) * -1

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial.sum(
            (monomial([*left, *right]), a * b)
            for left, a in self.terms
            for right, b in _polynomial(other).terms
        )

    @property
    def atoms(self) -> set[Hashable]:
        return {atom for factors, _ in self.terms for atom, _ in factors}

    def by_variables(self) -> dict[Monomial, Polynomial]:
        """The terms gathered by their tensor factors. Each coefficient may hold unknown numbers."""
        gathered: dict[Monomial, Polynomial] = {}
        for factors, coefficient in self.terms:
            unknown = frozenset(factor for factor in factors if isinstance(factor[0], UnknownNumber))
            term = Polynomial.sum([(unknown, coefficient)])
            gathered[factors - unknown] = term + gathered.get(factors - unknown, 0.0)
        return gathered


def _polynomial(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.of(value)


def evaluate(number: Polynomial, assumed: Mapping[UnknownNumber, float]) -> float:
    """The value of a coefficient, whose unknown numbers must all be assumed."""
    return sum(
        coefficient
        * prod(assumed[atom] ** power for atom, power in factors if isinstance(atom, UnknownNumber))
        for factors, coefficient in number.terms
    )


def solve(equations: Iterable[tuple[Polynomial, float]], assumed: Assumed) -> bool:
    """Add values to `assumed` that bring each coefficient to its target, where it has unknown numbers left.

    A coefficient with none is left as it is, for the caller to judge. Returns false if one cannot be solved.
    """

    def free(number: Polynomial) -> list[UnknownNumber]:
        return [atom for atom in number.atoms if isinstance(atom, UnknownNumber) and atom not in assumed]

    pending = list(equations)
    while pending:
        pending.sort(key=lambda equation: -len(free(equation[0])))
        number, target = pending.pop()
        unknowns = free(number)
        if not unknowns:
            continue
        if len(number.terms) != 1 or target == 0:
            return False
        assumed.update(dict.fromkeys(unknowns, 1.0))
        ratio = target / evaluate(number, assumed)
        power = dict(next(iter(number.terms))[0])[unknowns[0]]
        if ratio < 0 and abs(power) != 1:
            return False
        assumed[unknowns[0]] = ratio ** (1 / power)
    return True
