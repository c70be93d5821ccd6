"""Real GPU traces, which other people recorded and which are kept beside the checkout."""

from pathlib import Path

import pytest

TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"


def shared_trace(name):
    path = TRACES / f"{name}.json.gz"
    if not path.exists():
        pytest.skip("the real GPU traces are not in ../shared/traces")
    return path
