"""From what a session captured to a `Run`."""

from collections.abc import Sequence

from torchtidy.capture.clock import active_device
from torchtidy.capture.session import Session
from torchtidy.capture.takes import Take
from torchtidy.errors import one_line
from torchtidy.graph.recording.events import tie
from torchtidy.graph.recording.file import UNRECORDED
from torchtidy.model.run import Run
from torchtidy.trace.assemble import assemble
from torchtidy.trace.collect import Collector
from torchtidy.trace.header import Header

_ALIKE = 0.8  # the share of its calls that a typical step has in common with the profiled ones


def run_of(session: Session, source: str) -> Run:
    """Closes the session, and uses up what it captured."""
    session.close()
    run = Run(assemble(Collector(), Header(), source, []))
    takes = session.takes.kept
    try:
        run = _best_of(takes, session.takes.folder) if takes else run
        run.unprofiled_steps_s = _step_times(session, run)
    except Exception as error:
        run.warnings.append(f"What was captured could not be read: {one_line(error)}")
    if 0 < session.skip >= session.steps and not takes:
        run.warnings.append(f"Nothing was profiled: skip={session.skip}, but only {session.steps} steps ran.")
    if session.detector.heard_other_thread and not session.steps:
        run.warnings.append("The training ran on another thread. Enter torchtidy.profile() on that thread.")
    # Python also drops a trace function in which Ctrl-C lands, but then nothing more has run.
    if not session.was_interrupted and any(
        take.recorder and not take.recorder.saw_every_line for take in takes
    ):
        run.warnings.append("A debugger took over during a recorded step, so some source lines may be wrong.")
    session.takes.discard()

    run.trace.source = source
    run.facts = session.probes.stop()
    run.threads = session.threads
    run.warnings += [*session.warnings, *session.probes.warnings]
    return run


def _step_times(session: Session, run: Run) -> tuple[float, ...]:
    if session.timed or len(run.trace.host):
        return tuple(end.seconds_since(start) for start, end in session.timed)
    return (session.left.seconds_since(session.entered) / max(session.steps, 1),)


def _best_of(takes: Sequence[Take], folder: str) -> Run:
    """The trace of the take that was least disturbed, with the recording that is most like it."""
    ranked = sorted(takes, key=lambda take: (not take.is_entry, not take.cut_off))[::-1]
    unrecorded = [take for take in ranked if take.recorder is None]
    traced = max(unrecorded, key=lambda take: take.steps, default=ranked[0])
    run = Run(traced.kineto.read(folder))
    if traced.is_superseded:
        run.warnings.append("The block ended before a whole step was captured: these steps are parts of one.")
    elif traced.recorder is not None:
        run.warnings.append(_short_run_warning(traced))
    if traced.kineto.device is None and active_device() is not None:
        run.warnings.append("The device was first used after profiling began, so its kernels are missing.")

    best, best_likeness = None, -1.0
    for take in ranked:
        if take.recorder is not None and best_likeness < _ALIKE:
            recording = take.recorder.read(run.trace if take is traced else take.kineto.read(folder))
            likeness = tie(recording, run.trace)
            if likeness > best_likeness:
                best, best_likeness, run.graph = take, likeness, recording.graph
    if best is not None:
        run.warnings += _recording_warnings(best, best_likeness, run)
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


def _recording_warnings(take: Take, likeness: float, run: Run) -> list[str]:
    if take.cut_off:
        return [f"The recorded step was cut off, so its later part was not checked: {take.cut_off}."]
    if run.dataflow().named(UNRECORDED):
        return ["Lines that make sparse CSR or nested tensors cannot be recorded, and were not checked."]
    if likeness < _ALIKE:
        return [f"Steps vary: the recorded one shares {likeness:.0%} of its ops with a typical profiled one."]
    return []
