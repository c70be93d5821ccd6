"""Our split-cat pass against Inductor's pre-grad split/cat passes, with every graph run eagerly.

    python -m benchmarks.split_cat [PROGRAM]...

Each program is timed forward and backward, at two batch sizes, between a `neg` and a `sin` that stand for the
layers around it. It is also checked on its own, where the caller would see a view in the place of a copy.
"""

import sys
from dataclasses import dataclass, field
from statistics import geometric_mean, median

import torch
from torch._inductor import config
from torch._inductor.fx_passes.pre_grad import pre_grad_passes
from torch._inductor.fx_passes.split_cat import pre_grad_pass_names

import torchtidy
from benchmarks.copies import copies
from benchmarks.harness import interleaved, print_table, steady_process
from benchmarks.split_cat_programs import PROGRAMS
from torchtidy.measure.equivalence import difference, observe

BATCHES = (32, 512)


def inductor(gm, inputs):
    with config.patch(pre_grad_fusion_options={name: {} for name in pre_grad_pass_names}):
        return pre_grad_passes(gm, inputs)


CONTENDERS = {
    "eager": lambda gm, inputs: gm,
    "Inductor": inductor,
    "torchtidy": lambda gm, inputs: torchtidy.rewrite(gm, inputs, only=["split-cat"]).graph_module,
}


@dataclass
class Score:
    speedups: dict[int, list[float]] = field(default_factory=lambda: {batch: [] for batch in BATCHES})
    copied: list[int] = field(default_factory=list)  # bytes, forward, at the largest batch
    wrong: dict[str, str] = field(default_factory=dict)  # other values or gradients
    failed: dict[str, str] = field(default_factory=dict)  # an error, while rewriting or running
    other_memory: set[str] = field(default_factory=set)  # other strides or aliasing

    @property
    def speedup(self) -> float:
        return geometric_mean([each for speedups in self.speedups.values() for each in speedups])


def rewritten(function, inputs, contender):
    """Dynamo's graph of the function after the contender's passes, to be called without Dynamo."""
    found = []

    def backend(gm, examples):
        positions = [next(at for at, given in enumerate(inputs) if given is each) for each in examples]
        forward = contender(gm, examples).forward
        found.append(lambda *given: forward(*(given[at] for at in positions)))
        return forward

    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return found[0]


def checked(name, function, inputs, scores):
    """Each contender's version. One that fails is timed as eager."""
    expected, versions = observe(function, inputs), {}
    for who, contender in CONTENDERS.items():
        try:
            versions[who] = rewritten(function, inputs, contender)
            actual = observe(versions[who], inputs)
        except Exception as error:
            scores[who].failed[name] = str(getattr(error, "inner_exception", error)).splitlines()[0]
            versions[who] = versions["eager"]
            continue
        if problem := difference(expected, actual, memory=False):
            scores[who].wrong[name] = problem
        elif difference(expected, actual):
            scores[who].other_memory.add(name)
    return versions


def training_step(function, inputs):
    seeds = [torch.randn(output.shape) for output in function(*inputs)]
    return lambda: torch.autograd.grad(function(*inputs), inputs, seeds, allow_unused=True)


def measure(name, scores):
    program = PROGRAMS[name]

    def between_layers(x, y):
        results = program(x.neg(), y.neg())
        return [result.sin() for result in ([results] if torch.is_tensor(results) else results)]

    for batch in BATCHES:
        inputs = [torch.randn(batch, 768, requires_grad=True) for _ in range(2)]
        if batch == BATCHES[0]:
            checked(name, program, inputs, scores)
        versions = checked(name, between_layers, inputs, scores)
        steps = [training_step(version, inputs) for version in versions.values()]
        # Each runs twice and only the second run counts, or the first in line would warm the caches for all.
        times = interleaved([step for step in steps for _ in range(2)], rounds=31)[1::2]
        for who, own in zip(versions, times, strict=True):
            scores[who].speedups[batch].append(median(a / b for a, b in zip(times[0], own, strict=True)))
    for who, version in versions.items():
        scores[who].copied.append(copies(version, *inputs).nbytes)


def main(names):
    steady_process()
    if unknown := set(names) - set(PROGRAMS):
        sys.exit(f"no such program: {', '.join(sorted(unknown))}")
    names = names or list(PROGRAMS)
    scores = {who: Score() for who in CONTENDERS}
    for name in names:
        measure(name, scores)
    eager, theirs, ours = scores.values()
    rivals = list(CONTENDERS)[1:]
    print_table(
        [
            [
                name,
                *(f"{scores[who].speedups[batch][at]:.2f}x" for batch in BATCHES for who in rivals),
                " / ".join(f"{score.copied[at] / 1024:,.0f}" for score in scores.values()),
            ]
            for at, name in enumerate(names)
        ],
        [
            "program",
            *(f"{who}, batch {batch}" for batch in BATCHES for who in rivals),
            f"KiB copied: {' / '.join(scores)}",
        ],
    )
    for who in rivals:
        score = scores[who]
        by_batch = ", ".join(
            f"{geometric_mean(each):.2f}x at batch {n}" for n, each in score.speedups.items()
        )
        more = sum(mine > before for mine, before in zip(score.copied, eager.copied, strict=True))
        print(f"{who}: geometric mean {score.speedup:.2f}x ({by_batch})")
        share = sum(score.copied) / sum(eager.copied)
        print(f"  copies {share:.0%} of eager's bytes, and more in {more} programs")
        print(f"  returns other strides or aliases in {len(score.other_memory)} of {len(names)} programs")
        for verb, problems in (("is wrong", score.wrong), ("fails", score.failed)):
            print(f"  {verb} in {len(problems)}")
            for name, problem in problems.items():
                print(f"    {name}: {problem[:80]}")
    is_met = ours.speedup > theirs.speedup and not (ours.wrong or ours.failed or ours.other_memory)
    print(f"Target, faster than Inductor's passes with no wrong result: {'met' if is_met else 'MISSED'}")


if __name__ == "__main__":
    main(sys.argv[1:])
