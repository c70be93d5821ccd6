"""One stretch of the run under the profiler, and how the best of them become a `Run`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchtidy.analysis.run import Run
from torchtidy.capture.kineto import KinetoSession
from torchtidy.capture.recorder import Recorder
from torchtidy.dataflow.recording_events import tie

_ALIKE = 0.8  # the share of its calls that a typical step has in common with the profiled ones


@dataclass(eq=False)
class Take:
    kineto: KinetoSession
    recorder: Recorder | None
    is_entry: bool  # it began with the block, so it holds the warm-up
    is_superseded: bool = False  # its steps were marked by a weaker signal than the last
    steps: int = 0  # whole ones
    cut_off: str | None = None  # why


def run_from(takes: Sequence[Take], folder: str) -> Run:
    """The trace of the take that was least disturbed, with the recording that is most like it."""
    ranked = sorted(takes[::-1], key=lambda take: (take.is_entry, take.cut_off is not None))
    traced = next((take for take in ranked if take.recorder is None), ranked[0])
    run = Run(traced.kineto.read(folder))
    if traced.is_superseded:
        run.warnings.append("The block ended before a whole step was captured: these steps are parts of one.")
    elif traced.recorder is not None:
        run.warnings.append(_short_run_warning(traced))

    best, best_likeness = None, -1.0
    for take in ranked:
        if take.recorder is not None and best_likeness < _ALIKE:
            recording = take.recorder.read()
            likeness = tie(recording, run.trace)
            if likeness > best_likeness:
                best, best_likeness, run.graph = take, likeness, recording.graph
    if best is not None:
        run.warnings += _recording_warnings(best, best_likeness)
    return run


def _short_run_warning(take: Take) -> str:
    advice = "Profile a loop of 12 steps for figures that can be trusted."
    if take.cut_off:
        return "The profile holds only the start of a step, and the recorder slowed it, so times are rough."
    if not take.steps:
        return (
            "No steps were found, so the whole block counts as one, with its warm-up and the recorder's "
            f"overhead. Call prof.step() after each step. {advice}"
        )
    which = "first step was profiled, with its warm-up" if take.is_entry else "second step was profiled"
    return f"The loop was short: only its {which}, and the recorder slowed that step. {advice}"


def _recording_warnings(take: Take, likeness: float) -> list[str]:
    assert take.recorder is not None
    warnings = []
    if take.cut_off:
        warnings.append(f"The recorded step was cut off, so its later part was not checked: {take.cut_off}.")
    elif likeness < _ALIKE:
        warnings.append(
            f"Steps vary: the recorded one shares {likeness:.0%} of its ops with a typical profiled one."
        )
    if not take.recorder.saw_every_line:
        warnings.append("A debugger took over during the recorded step, so some source lines may be wrong.")
    return warnings
