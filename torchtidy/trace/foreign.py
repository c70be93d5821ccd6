"""Names the files that get mistaken for traces."""

import re

from torchtidy.errors import TorchtidyError

SNIFF_BYTES = 1 << 16
_EXPORT = "save one with prof.export_chrome_trace(path)"
REPORT = "a torchtidy report"
NOT_JSON = _BINARY, _TEXT = "binary data", "text other than JSON"

# What it starts with or holds, what it is, and what to do instead.
_KINDS = [
    (rb'\A\s*\{(?=.*"schema"\s*:)(?=.*"nodes"\s*:\s*\[)', "a PyTorch execution trace", _EXPORT),
    (
        rb'\A\s*\{(?=.*"(?:schema_version|pattern)"\s*:)(?=.*"(?:findings|step_time_s)"\s*:)',
        REPORT,
        "open it with torchtidy.Report.load or torchtidy diff",
    ),
    (rb'\A\s*\{(?=.*"runs"\s*:\s*\[)(?=.*(?:sarif|"driver"))', "a SARIF log", _EXPORT),
    (rb'\A\s*\{(?=.*"(?:cell_type|nbformat)"\s*:)', "a Jupyter notebook", _EXPORT),
    (rb"\A\s*\{(?=.*speedscope\.app)", "a speedscope profile", _EXPORT),
    (rb"\Aversion https://git-lfs", "a Git LFS pointer", "fetch its content with git lfs pull"),
    (rb"\APK\x03\x04", "a zip archive or a torch.save file", "if it holds traces, unpack it first"),
    (rb"\A.{257}ustar", "a tar archive", "unpack it first"),
    (
        rb"\A(?:BZh\d|\xfd7zXZ)",
        "compressed with bzip2 or xz",
        "unpack it first; gzip and zstd are read as they are",
    ),
    (rb"\A\x80[\x02-\x05]", "a pickle, such as a memory snapshot", _EXPORT),
    (rb"\A.{0,40}brain\.Event", "a TensorBoard event file", "give the folder or its .pt.trace.json files"),
    (rb"\A(?:NVIDIA Tegra Profiler|SQLite format 3)", "an Nsight report or a database", _EXPORT),
    (rb"(?i)\A\s*<(?:!doctype|html)", "an HTML page", _EXPORT),
]


class NotATrace(TorchtidyError):
    """The file is of another kind, as opposed to a trace that cannot be read."""

    def __init__(self, path: str, kind: str, advice: str = _EXPORT) -> None:
        super().__init__(path, kind, advice)
        self.kind = kind

    def __str__(self) -> str:
        return "{} is {}, not a profiler trace: {}".format(*self.args)


def recognize(path: str, start: bytes) -> NotATrace | None:
    for signature, kind, advice in _KINDS:
        if re.search(signature, start[:SNIFF_BYTES], re.DOTALL):
            return NotATrace(path, kind, advice)
    return None


def describe(path: str, start: bytes) -> NotATrace:
    """The error for a file in which no events were found."""
    kinds = {b"{": 'JSON with no "traceEvents" list', b"[": "a list that holds no events"}
    other = _BINARY if re.search(rb"[\x00-\x08]", start[:SNIFF_BYTES]) else _TEXT
    if re.fullmatch(rb'\s*(?:null|true|false|-?\d[\d.]*|".*")\s*', start[:SNIFF_BYTES]):
        other = "a single JSON value"
    return recognize(path, start) or NotATrace(path, kinds.get(start.lstrip()[:1], other))
