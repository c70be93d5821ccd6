import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean, median

from torchtidy.costs.timeline import critical_s
from torchtidy.model.facts import Compilation, Facts
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import caveats
from torchtidy.rules.pattern import Pattern
from torchtidy.source.places import Site, is_framework
from torchtidy.trace.trace import Event

_COMPILE = r"^(?:_compile\.(?:<locals>\.)?compile_inner|entire_frame_compile) \(dynamo_timed\)$"
# Once or twice is how torch.compile learns that a size varies, or meets validation. It then settles.
_FEWEST_RECOMPILATIONS = 3
_FEWEST_STEADY_STEPS = 2
_BASIS = "the time spent compiling, for as long as it goes on"
_FIRST_STEADY_STEP = 2
_RECOMPILE_LIMIT = 8
_COMPILE_ID = re.compile(r"^\d+/\d+: ")

_FOR_SIZES = (
    "# Compile once for every size, or pad the inputs to a few fixed ones.\n"
    "compiled = torch.compile(model, dynamic=True)"
)
_FOR_NUMBERS = (
    "# Keep what changes in a tensor, or move its use out of the compiled function.\n"
    "value = torch.tensor(0.0)  # once\n"
    "value.fill_(number)  # in each step\n"
    "compiled(batch, value)"
)
_FOR_OBJECTS = (
    "# Make and compile the module once, outside the loop, and pass it the same objects each time.\n"
    "compiled = torch.compile(model)\n"
    "for batch in loader:\n"
    "    compiled(batch)"
)
_TO_FIND_OUT = (
    "# Print the guard that fails. Then pass that value as a tensor, or compile with dynamic=True.\n"
    "torch._logging.set_logs(recompiles=True)"
)


class Recompilation(Pattern):
    """`torch.compile` keeps compiling the same function after warm-up.

    ## Why it is slow

    Compiled code holds only for the sizes, Python values and objects that it was traced with. When one of
    them changes, the function is compiled again, which takes as long as many steps. At its recompile limit,
    eight by default, torch gives up and runs every new case eagerly: the stalls end, and so does the gain
    from compiling. The saving is for the steps that stall.

    ## Example

    ```python
    compiled = torch.compile(model, dynamic=False)
    for tokens in batches_of_any_length:
        compiled(tokens)
    ```

    ## Fix

    The finding quotes the guard that failed. For a size, compile with `dynamic=True` or pad to a few lengths.
    For a number that changes, such as a step counter or a temperature, keep it in a tensor.

    ```python
    compiled = torch.compile(model, dynamic=True)
    ```
    """

    slug = "recompilation"
    title = "Compiled again after warm-up"
    safety = "close"
    explains = ("graph-breaks",)

    def check(self, run: Run) -> Iterator[Match]:
        events = run.trace.events(run.trace.host.outermost(run.trace.host.matching(_COMPILE)))
        if run.facts is not None:
            for again in _repeated(run.facts):
                yield _live_match(run.facts, again, events).with_caveats(caveats.of_compiling(run))
            return
        late = [event for event in events if event.step]
        if len({event.step for event in late}) >= _FEWEST_STEADY_STEPS:
            yield Match(
                message=f"torch.compile ran {len(late)} times after the first of {run.step_count} steps.",
                fix=_TO_FIND_OUT,
                events=late,
                modelled_s=critical_s(run, late),
                basis=_BASIS,
            ).with_caveats(caveats.of_compiling(run))


def _repeated(facts: Facts) -> list[list[Compilation]]:
    """The recompilations of each cause. Functions that compile in the same steps have one cause."""
    by_function = defaultdict(list)
    for compilation in facts.compilations:
        by_function[compilation.function].append(compilation)
    by_steps: dict[frozenset[int], list[Compilation]] = defaultdict(list)
    for compilations in by_function.values():
        again = [each for each in compilations if each.earlier or each.step > compilations[0].step]
        steady_steps = frozenset(each.step for each in again if each.step >= _FIRST_STEADY_STEP)
        if len(again) < _FEWEST_RECOMPILATIONS or len(steady_steps) < _FEWEST_STEADY_STEPS:
            continue
        # A few fixed sizes are soon all compiled. At the limit, compiling ends without having settled.
        if 2 * max(steady_steps) >= facts.steps or again[-1].earlier + 1 >= _RECOMPILE_LIMIT:
            by_steps[steady_steps] += again
    return list(by_steps.values())


def _live_match(facts: Facts, again: list[Compilation], events: list[Event]) -> Match:
    function = again[0].function
    own = [each for each in again if each.function == function]
    guard = _COMPILE_ID.sub("", own[-1].reason.strip()).split("\n")[0].split(" #")[0].strip()[:160]
    cause = f", last because this guard failed: `{guard}`" if guard else ""
    steps = max(facts.steps, 1)
    stalls = facts.by_step((each.step, each.took_s) for each in again)
    caller = own[-1].caller
    name = "A module" if is_framework(function.file) else f"`{function.function}`"
    return Match(
        message=f"{name} was compiled {len(own)} more times in {steps} steps{cause}.",
        fix=_fix(guard),
        events=events,
        site=caller if caller and caller.statement else Site((function,), exact=False),
        count=len(own) / steps,
        evidence="proven",
        modelled_s=median(stalls) or mean(stalls) or sum(each.took_s for each in again) / steps,
        basis=_BASIS,
    )


def _fix(guard: str) -> str:
    if re.search(r"(?:size|stride) mismatch|\.size\(\)", guard):
        return _FOR_SIZES
    if not guard or re.search(r"check_(?:obj|type)_id|__code__|deallocated", guard):
        return _FOR_OBJECTS
    return _FOR_NUMBERS if re.search(r"== -?\d", guard) else _TO_FIND_OUT
