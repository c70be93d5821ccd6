from collections import Counter
from collections.abc import Iterator

from torchtidy.graph.families import PICKS
from torchtidy.graph.ops import Graph, Op
from torchtidy.graph.regions import describe
from torchtidy.model.match import Match
from torchtidy.model.run import Run
from torchtidy.rules import Rule, Trial, caveats
from torchtidy.source.edits import Edit
from torchtidy.source.places import Site

from ..native_ops.matcher import find_kernels
from .edit import hoist
from .repeats import Repeats, find_repeats


class RepeatedComputation(Rule[Repeats]):
    """The same op runs again on the same unchanged inputs, within a step.

    ## Why it is slow

    Every repeat costs as much as the first, forward and backward, and keeps its own activations. The usual
    cause is a loop whose body holds something that does not change, or one module called twice on one input.

    ## Example

    ```python
    for word in words:
        keys = self.to_keys(memory)
        state = self.cell(word, attend(state, keys, memory))
    ```

    ## Fix

    Compute it once and use the result.

    ```python
    keys = self.to_keys(memory)
    for word in words:
        state = self.cell(word, attend(state, keys, memory))
    ```

    Random ops, activation checkpointing and repeats on both sides of a `backward` are not reported.
    """

    slug = "repeated-computation"
    title = "The same computation, repeated"
    safety = "close"
    fix_pass = "reuse-results"

    def find(self, graph: Graph) -> Iterator[Repeats]:
        kernel_of = {op: kernel for kernel in graph.shared(find_kernels) for op in kernel.ops}
        for repeats in find_repeats(graph):
            kernels = {kernel_of.get(op) for op in repeats.ops}
            if len(kernels) == 1 and None not in kernels:
                continue  # as `x - mean` is in a hand-written norm, whose own fix takes it away
            if not _is_on_elements(repeats.work):  # there, the loop over those elements is the cause
                yield repeats

    def describe(self, repeats: Repeats, run: Run) -> Match:
        work = repeats.work
        heaviest = max(work, key=lambda op: _duration(run, op))
        first = repeats.originals[heaviest]
        times = Counter(repeats.originals.values())[first] + 1
        others = len({repeats.originals[op] for op in work}) - 1
        with_others = f", with {others} more op{'s' * (others > 1)}," if others else ""
        has_gradients = any(op.output.requires_grad for op in work)
        site = _call_site(repeats, heaviest)
        return Match(
            message=f"`{heaviest.name}` of a {describe(heaviest.inputs[0])} tensor{with_others} "
            f"runs {times} times on the same unchanged inputs.",
            fix=_fix(heaviest, first, site),
            ops=repeats.ops,
            site=site,
            count=times - 1,
            safety="close" if has_gradients else "exact",
        ).with_caveats(caveats.rounding_of(op.output for op in work if has_gradients))

    def edit(self, repeats: Repeats, run: Run) -> Edit:
        heaviest = max(repeats.work, key=lambda op: _duration(run, op))
        return hoist(repeats, _call_site(repeats, heaviest), run.dataflow())

    def trial(self, repeats: Repeats, run: Run) -> Trial:
        from torchtidy.estimate.removal import removal_trial

        kept = [op for op in repeats.ops if op not in repeats.originals]
        return removal_trial(repeats.ops, run.dataflow(), kept)


def _is_on_elements(work: list[Op]) -> bool:
    inputs = [value for op in work for value in op.inputs]
    is_picked = any(value.producer and value.producer.name in PICKS for value in inputs)
    return is_picked and not any(value.ndim for value in inputs)


def _duration(run: Run, op: Op) -> int:
    return min((run.trace.event(row).duration for row in op.events), default=0)


def _call_site(repeats: Repeats, heaviest: Op) -> Site:
    """The call to change: where a whole function repeats, that is the call to it, not a line inside it."""
    site, first = heaviest.site, repeats.originals[heaviest].site
    frames, earlier = site.frames[::-1], first.frames[::-1]
    parting = next((depth for depth, (a, b) in enumerate(zip(frames, earlier, strict=False)) if a != b), None)
    if parting is None:
        # One line in a loop. The loop is no deeper than the frame from which the result is used.
        readers = [user for op in repeats.results for value in op.outputs for user in value.users]
        outside = next((user.site.frames[::-1] for user in readers if user not in repeats.originals), frames)
        parting = next(
            (depth for depth, (a, b) in enumerate(zip(frames, outside, strict=False)) if a != b), None
        )
    if parting is None:
        return site
    outer = Site(frames[parting::-1], site.module, site.exact)
    if outer.statement is None or outer.statement == site.statement:
        return site
    return outer._replace(module="")


def _fix(repeat: Op, first: Op, site: Site) -> str:
    name = repeat.site.module.rpartition(".")[2]
    is_module_call = site is repeat.site and name.isidentifier() and site.frames[0] != site.statement
    call = f"self.{name}(x)" if is_module_call else "compute(x)"
    if first.site.frames == repeat.site.frames:
        return f"# Compute it once, above the loop if there is one, and use that each time:\nresult = {call}"
    return f"# Keep the result of the first call, and use it here:\nresult = {call}"
