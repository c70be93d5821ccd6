"""Profiling a step function, as a user's loop would."""

import torch

import torchtidy
from torchtidy.rules.causes import check_patterns
from torchtidy.rules.discovery import patterns
from torchtidy.rules.general import GeneralRule
from torchtidy.rules.settings import Settings

# What these report depends on the times, which in a tiny program are mostly noise. They have their own tests.
GENERAL = frozenset(slug for slug, pattern in patterns().items() if issubclass(pattern, GeneralRule))


def profiled(step, steps=12, **options):
    with torchtidy.profile(**options) as prof:
        for _ in range(steps):
            step()
            prof.step()
    if torch.cuda.is_initialized() and _uses_cuda(prof.run()):
        assert len(prof.run().trace.device), "CUDA tensors were used, and the profile holds no kernel"
    return prof


def _uses_cuda(run):
    ops = run.graph.ops if run.graph else []
    return any(str(value.device).startswith("cuda") for op in ops for value in op.outputs)


def matches(step, slug=None):
    """Each (slug, match) that is no symptom of another. With a slug, only that pattern's."""
    checked = check_patterns(profiled(step).run(), Settings(ignore=GENERAL))
    assert not [warning for warning in checked.warnings if slug is None or slug in warning.replace("_", "-")]
    causes = [cause for cause in checked.causes() if slug in (None, cause.pattern.slug)]
    return [(cause.pattern.slug, match) for cause in causes for match in cause.matches]


def findings(step, benchmark=False, **options):
    """The minor ones too, since a busy machine can move a finding across the threshold."""
    report = profiled(step, **{"ignore": GENERAL, **options}).report(benchmark=benchmark)
    return report.findings + report.minor
