"""A stand-in for `torch.profiler._pattern_matcher`, which PyTorch has removed."""

import json
from pathlib import Path
from typing import Any

from torchtidy.errors import TorchtidyError
from torchtidy.files import check_writable, write_atomically
from torchtidy.model.finding import Finding
from torchtidy.pipeline.flow import analyze
from torchtidy.rules.discovery import patterns

_FILE_NAME = "torchtidy_report.json"
_NO_SOURCE = "<unknown>"


def report_all_anti_patterns(
    prof: Any, should_benchmark: bool = False, print_enable: bool = True, json_report_dir: str | None = None
) -> None:
    """Report on a `torch.profiler.profile`, or on a `torchtidy.profile`.

    The JSON file maps each source file to its matches. Entries of other files that it already holds are kept.
    """
    path = None if json_report_dir is None else check_writable(Path(json_report_dir, _FILE_NAME))
    earlier = _read(path) if path is not None and path.exists() else {}
    report = prof.report(benchmark=should_benchmark) if hasattr(prof, "report") else analyze(prof)
    if path is not None:
        by_file: dict[str, list[dict[str, Any]]] = {}
        for finding in report.findings + report.minor:
            by_file.setdefault(finding.file or _NO_SOURCE, []).append(_entry(finding))
        write_atomically(path, json.dumps(earlier | by_file, indent=4))
    if print_enable:
        print(report)
        if should_benchmark and not hasattr(prof, "report"):
            print("These savings come from the trace. To have them timed, record with torchtidy.profile().")


def _entry(finding: Finding) -> dict[str, Any]:
    return {
        "line_number": finding.line or 0,
        "name": getattr(patterns().get(finding.pattern), "pytorch_name", None) or finding.pattern,
        "url": "",
        "message": f"{finding.message}\n{finding.fix}",
    }


def _read(path: Path) -> dict[str, Any]:
    try:
        earlier = json.loads(path.read_bytes().strip() or "{}")
    except (OSError, ValueError) as error:
        raise TorchtidyError(f"cannot add to {path}, which was left as it is: {error}") from error
    if not isinstance(earlier, dict):
        raise TorchtidyError(f"cannot add to {path}, which was left as it is: it does not hold a JSON object")
    return earlier
