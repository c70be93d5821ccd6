"""Random loops give the same values, gradients and aliasing when they are rewritten.

For a long run, set TORCHTIDY_EXAMPLES to a few thousand, and TORCHTIDY_SEED to any number.
"""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, assume, given, note, seed, settings
from hypothesis import strategies as st

from tests.support.loops import rewritten
from tests.support.printed import assert_printed_code_agrees
from tests.support.random_loops import defined, inputs, programs
from torchtidy.measure.equivalence import observe

EXAMPLES = int(os.environ.get("TORCHTIDY_EXAMPLES", "60"))


def check(source, with_gradients, exact=False):
    """The rewrite, or None for a program that eager refuses."""
    program, examples = defined(source), inputs(with_gradients)
    try:
        observe(program, examples)
    except RuntimeError:
        return None
    result = rewritten(program, *examples, exact=exact)
    assert len(result.applied) < 24, "the rewrites do not come to an end"
    return result


def test_random_loops_do_what_they_did():
    outcomes = Counter()

    @seed(int(os.environ.get("TORCHTIDY_SEED", "0")))
    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(programs(), st.tuples(*[st.booleans()] * 4), st.sampled_from([False, False, False, True]))
    def run(source, with_gradients, exact):
        note(source)
        result = check(source, with_gradients, exact)
        assume(result is not None)
        outcomes[any("run as one" in entry.detail for entry in result.applied)] += 1

    run()
    assert outcomes[True] > EXAMPLES // 10, "too few programs were batched for this to test anything"


@pytest.mark.slow
def test_the_code_that_is_printed_for_random_loops_does_what_they_did():
    printed = []

    @seed(int(os.environ.get("TORCHTIDY_SEED", "1")))
    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(programs())
    def run(source):
        note(source)
        result = check(source, [False] * 4)
        if result and result.applied and not result.declined and "run as one" in result.applied[0].detail:
            assert_printed_code_agrees(defined(source), *inputs([False] * 4))
            printed.append(source)

    run()
    assert len(printed) > EXAMPLES // 10
