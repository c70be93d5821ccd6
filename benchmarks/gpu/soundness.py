"""Whether a profile of work on the device came out whole."""

from torchtidy.report.report import Report
from torchtidy.trace.trace import Trace

_LAUNCHES = (
    "cudaLaunchKernel",
    "cudaLaunchKernelExC",
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cudaGraphLaunch",
)
# Other warnings, such as that profiling slowed the step, depend on the machine's load.
_SIGNS_OF_FAILURE = ("failed", "could not", "out of memory")


def problems(report: Report, trace: Trace | None = None) -> list[str]:
    """With the trace, each launch must also have its kernel."""
    found = [warning for warning in report.warnings if any(sign in warning for sign in _SIGNS_OF_FAILURE)]
    if not report.kernels:
        found.append("the report has no kernels")
    if not verdict_of(report):
        found.append("the report has no verdict")
    if trace is not None and (lost := sum(not call.device_work for call in trace.named(*_LAUNCHES))):
        found.append(f"{lost} launches have no kernel")
    return found


def verdict_of(report: Report) -> str | None:
    return (report.to_dict()["breakdown"] or {}).get("verdict")
