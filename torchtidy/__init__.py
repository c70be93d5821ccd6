"""Find what makes a PyTorch step slow, and measure what fixing it saves."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Loaded on first use, so that reading a trace never pays for importing torch.
_HOMES = {
    "Finding": "torchtidy.analysis.finding",
    "Match": "torchtidy.analysis.pattern",
    "Pattern": "torchtidy.analysis.pattern",
    "Report": "torchtidy.report.report",
    "Skip": "torchtidy.analysis.pattern",
    "TorchtidyError": "torchtidy.errors",
    "analyze": "torchtidy.flow",
    "bench": "torchtidy.estimate.bench",
    "optimize": "torchtidy.passes.optimize",
    "profile": "torchtidy.capture.profiler",
    "read_trace": "torchtidy.trace.reader",
    "report_all_anti_patterns": "torchtidy.integrations.pattern_matcher",
    "rewrite": "torchtidy.passes.rewrite",
    "trace_handler": "torchtidy.integrations.handler",
}

if TYPE_CHECKING:
    from torchtidy.analysis.finding import Finding
    from torchtidy.analysis.pattern import Match, Pattern, Skip
    from torchtidy.capture.profiler import profile
    from torchtidy.errors import TorchtidyError
    from torchtidy.estimate.bench import bench
    from torchtidy.flow import analyze
    from torchtidy.integrations.handler import trace_handler
    from torchtidy.integrations.pattern_matcher import report_all_anti_patterns
    from torchtidy.passes.optimize import optimize
    from torchtidy.passes.rewrite import rewrite
    from torchtidy.report.report import Report
    from torchtidy.trace.reader import read_trace

__all__ = [
    "Finding",
    "Match",
    "Pattern",
    "Report",
    "Skip",
    "TorchtidyError",
    "analyze",
    "bench",
    "optimize",
    "profile",
    "read_trace",
    "report_all_anti_patterns",
    "rewrite",
    "trace_handler",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchtidy' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
