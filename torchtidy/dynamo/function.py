"""A function under `optimize`: which of its two versions each call runs."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from torchtidy import compat
from torchtidy.dynamo.backend import Compiler, Options
from torchtidy.dynamo.calls import Idle, Signature, signature_of
from torchtidy.dynamo.gate import Gate, TracingBudget
from torchtidy.dynamo.race import Race
from torchtidy.dynamo.record import Rewrites

_TRIAL_CALLS = 3  # early calls may set things up, and take other paths than later ones


class CompileOptions(NamedTuple):
    options: Options
    dynamic: bool | None
    budget_s: float


class OptimizedFunction:
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], settings: CompileOptions) -> None:
        # `torch.export` reads the code of a model's `forward`.
        functools.update_wrapper(self, function, (*functools.WRAPPER_ASSIGNMENTS, "__code__"), updated=())
        self.settings = settings
        self._compiler = Compiler(settings.options)
        self._gate = Gate(self._compiler)
        self._compiled = compat.compile_with_gate(function, self._compiler, self._gate, settings.dynamic)
        self._idle = Idle()
        self._budgets: dict[Hashable, TracingBudget] = {}
        self._races: dict[Hashable, Race] = {}

    @property
    def rewrites(self) -> Rewrites:
        for race in list(self._races.values()):
            self._end_turn(race)
        return self._compiler.rewrites

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if torch.compiler.is_compiling() or self._needs_original():
            return function(*args, **kwargs)
        if self.settings.options.backend is not None:  # the user chose it, and its numbers may differ
            return self._rewritten(TracingBudget(math.inf), *args, **kwargs)
        call = signature_of(None, (function, *args, *kwargs.values()))
        race = self._race_of(call)
        if race is None or (race.timing and race.timing.dropped):
            return function(*args, **kwargs)
        rewritten = functools.partial(self._rewritten, self._budgets[call.kind])
        if race.timing:
            return rewritten(*args, **kwargs)
        if (turn := race.turn) and (
            turn.is_running or (compat.is_in_backward() and compat.saved_tensor_hook())
        ):
            return (function if turn.is_original else rewritten)(*args, **kwargs)  # nested, or recomputed
        turn = turn or race.start_turn()
        traced, runs = self._gate.traced, self._compiler.rewritten_runs
        result = turn.run(function if turn.is_original else rewritten, call.elements, args, kwargs)
        race.has_rewrite |= self._compiler.rewritten_runs != runs
        if self._gate.traced != traced:
            race.traced_calls += 1
            turn.is_fair = False
        if not race.has_rewrite and not compat.has_dispatch_modes():
            if self._gate.traced == traced or race.traced_calls >= _TRIAL_CALLS:
                self._idle.add(call)
        elif not self._gate.has_run_backward:
            turn.await_backward((args, kwargs), result)
        return result

    def _rewritten(self, budget: TracingBudget, /, *args: Any, **kwargs: Any) -> Any:
        with self._gate.call(budget):
            return self._compiled(*args, **kwargs)

    def _needs_original(self) -> bool:
        if compat.is_jit_or_fx_tracing() or compat.has_global_hooks():  # Dynamo keeps no guard on those
            return True
        if compat.has_function_modes():  # which would hear of Dynamo's own calls
            return True
        if compat.saved_tensor_hook() is not None:
            return compat.has_dispatch_modes()  # selective checkpointing chooses among the original's ops
        # A reentrant checkpoint's two runs are traced apart, and must draw the same numbers.
        options = self.settings.options
        return options.allow_random and (compat.is_in_backward() or compat.is_in_custom_forward())

    def _race_of(self, call: Signature) -> Race | None:
        """None where there is nothing to rewrite. Inputs within a factor of two in size share a race."""
        key = call.kind, call.elements.bit_length()
        if (race := self._races.get(key)) is not None:
            self._end_turn(race)
            if race.has_rewrite or race.turn is not None:
                return race
        if call in self._idle:
            return None
        self._budgets.setdefault(call.kind, TracingBudget(self.settings.budget_s))
        return self._races.setdefault(key, Race())

    def _end_turn(self, race: Race) -> None:
        if (turn := race.turn) is not None and turn.is_over:
            race.end_turn()
            if race.timing:
                self._compiler.rewrites.timings.append(race.timing)
