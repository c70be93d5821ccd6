"""From what a session captured to a `Run`."""

from collections.abc import Sequence

from torchtidy.capture.clock import active_device
from torchtidy.capture.session import Session
from torchtidy.capture.windows import Window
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
    windows = session.schedule.windows.kept
    try:
        run = _best_of(windows, session.schedule.windows.folder) if windows else run
        run.unprofiled_steps_s = _step_times(session, run)
    except Exception as error:
        run.warnings.append(f"What was captured could not be read: {one_line(error)}")
    if 0 < session.skip >= session.steps and not windows:
        run.warnings.append(f"Nothing was profiled: skip={session.skip}, but only {session.steps} steps ran.")
    if session.detector.heard_other_thread and not session.steps:
        run.warnings.append("The training ran on another thread. Enter torchtidy.profile() on that thread.")
    # Python also drops a trace function in which Ctrl-C lands, but then nothing more has run.
    if not session.was_interrupted and any(
        window.recorder and not window.recorder.saw_every_line for window in windows
    ):
        run.warnings.append("A debugger took over during a recorded step, so some source lines may be wrong.")
    session.schedule.windows.discard()

    run.trace.source = source
    run.facts = session.schedule.probes.stop()
    run.threads = session.threads
    run.warnings += [*session.warnings, *session.schedule.probes.warnings]
    return run


def _step_times(session: Session, run: Run) -> tuple[float, ...]:
    if session.schedule.timed or len(run.trace.host):
        return tuple(end.seconds_since(start) for start, end in session.schedule.timed)
    return (session.left.seconds_since(session.entered) / max(session.steps, 1),)


def _best_of(windows: Sequence[Window], folder: str) -> Run:
    """The trace of the window that was least disturbed, with the recording that is most like it."""
    ranked = sorted(windows, key=lambda window: (not window.is_entry, not window.cut_off))[::-1]
    unrecorded = [window for window in ranked if window.recorder is None]
    traced = max(unrecorded, key=lambda window: window.steps, default=ranked[0])
    run = Run(traced.kineto.read(folder))
    run.samples = traced.kineto.samples(run.trace)
    if traced.is_superseded:
        run.warnings.append("The block ended before a whole step was captured: these steps are parts of one.")
    elif traced.recorder is not None:
        run.warnings.append(_short_run_warning(traced))
    if traced.kineto.device is None and active_device() is not None:
        run.warnings.append("The device was first used after profiling began, so its kernels are missing.")

    best, best_likeness = None, -1.0
    for window in ranked:
        if window.recorder is not None and best_likeness < _ALIKE:
            recording = window.recorder.read(run.trace if window is traced else window.kineto.read(folder))
            likeness = tie(recording, run.trace)
            if likeness > best_likeness:
                best, best_likeness, run.graph = window, likeness, recording.graph
    if best is not None:
        run.warnings += _recording_warnings(best, best_likeness, run)
    return run


def _short_run_warning(window: Window) -> str:
    advice = "Profile a loop of 12 steps for figures that can be trusted."
    if window.cut_off:
        return "The profile holds only the start of a step, and the recorder slowed it, so times are rough."
    if not window.steps:
        return (
            "No steps were found, so the whole block counts as one, with its warm-up and the recorder's "
            f"overhead. Call prof.step() after each step. {advice}"
        )
    which = "first step was profiled, with its warm-up" if window.is_entry else "second step was profiled"
    return f"The loop was short: only its {which}, and the recorder slowed that step. {advice}"


def _recording_warnings(window: Window, likeness: float, run: Run) -> list[str]:
    if window.cut_off:
        return [f"The recorded step was cut off, so its later part was not checked: {window.cut_off}."]
    if run.dataflow().named(UNRECORDED):
        return ["Lines that make sparse CSR or nested tensors cannot be recorded, and were not checked."]
    if likeness < _ALIKE:
        return [f"Steps vary: the recorded one shares {likeness:.0%} of its ops with a typical profiled one."]
    return []
