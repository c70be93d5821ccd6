import gc
import os
import sys

os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest


def pytest_collection_finish():
    # Each profile() scans the heap, and what the imports made is most of it.
    gc.freeze()


def pytest_collection_modifyitems(items):
    needing_cuda = [item for item in items if item.get_closest_marker("cuda")]
    if needing_cuda:
        import torch

        if not torch.cuda.is_available():
            for item in needing_cuda:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def dynamo_starts_afresh():
    """Which files share a process differs from run to run."""
    if (utils := sys.modules.get("torch._dynamo.utils")) and utils.get_compilation_metrics():
        sys.modules["torch"].compiler.reset()
        utils.clear_compilation_metrics()
