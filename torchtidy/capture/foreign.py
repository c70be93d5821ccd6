"""A profiler that is the user's own."""

import torch


def is_collecting(profiler: torch.profiler.profile) -> bool:
    """Whether it has begun to warm up or to record, and has not stopped."""
    session = vars(profiler).get("profiler")
    return session is not None and session.kineto_results is None
