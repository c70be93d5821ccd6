"""What a piece of Python code is to the recorder."""

import os
import sys
import threading
from enum import Enum, auto
from types import FrameType

import torch

from torchtidy import compat
from torchtidy.capture.tracing import frames_from
from torchtidy.graph.ops import Phase
from torchtidy.source.places import is_framework, is_library

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PHASES: dict[tuple[str, str], Phase] = {
    ("autograd/__init__.py", "backward"): "backward",
    ("autograd/__init__.py", "grad"): "backward",
    compat.OPTIMIZER_STEP: "optimizer",
    ("optim/optimizer.py", "zero_grad"): "optimizer",
    ("nn/modules/module.py", "zero_grad"): "optimizer",
    ("utils/data/dataloader.py", "__iter__"): "loader",
    ("utils/data/dataloader.py", "__next__"): "loader",
}


class Role(Enum):
    FOLLOWED = auto()  # its lines may run ops
    PLUMBING = auto()  # any op in it is put down to its caller
    UNRELATED = auto()  # it has nothing to do with torch, and may run for minutes
    # The profiler runs it while it notes an op's arguments, and a mark there corrupts its events.
    INSIDE_OP = auto()
    MODULE_CALL = auto()
    COMPILED_CALL = auto()
    SETUP = (
        auto()
    )  # an import, a compilation or a wait for another thread, none of whose ops belong to a step


def role_of(frame: FrameType) -> tuple[Role, Phase | None]:
    """The role, and the phase that the code begins."""
    code = frame.f_code
    if code is compat.MODULE_CALL:
        return Role.MODULE_CALL, None
    if code.co_name == "__torch_dispatch__":
        return Role.INSIDE_OP, None
    if code.co_filename.startswith(_TORCH):
        path = code.co_filename.removeprefix(_TORCH).replace(os.sep, "/")
        return _role_in_torch(path, code.co_name), _PHASES.get((path, code.co_name))
    if code.co_name == "_find_and_load" and "importlib" in code.co_filename:
        return Role.SETUP, None
    if code.co_filename == threading.__file__ and code.co_name in ("join", "wait"):
        return Role.SETUP, None
    if is_framework(code.co_filename):
        return Role.PLUMBING, None
    if is_library(code.co_filename) and not _uses_torch(frame):
        return Role.UNRELATED, None
    return Role.FOLLOWED, None


def is_in_compiled_call(innermost: FrameType) -> bool:
    in_torch = (frame for frame in frames_from(innermost) if frame.f_code.co_filename.startswith(_TORCH))
    return any(role_of(frame)[0] is Role.COMPILED_CALL for frame in in_torch)


def is_called_as_a_hook(frame: FrameType) -> bool:
    """Within a backward pass: whether autograd called it, and not a checkpoint that runs forward again."""
    for caller in frames_from(frame.f_back):
        file = caller.f_code.co_filename
        if file == torch.autograd.graph.__file__:
            return True
        if not is_framework(file) or os.path.basename(file) == "checkpoint.py":
            break
    return False


def _role_in_torch(path: str, function: str) -> Role:
    if path in compat.COMPILER_FILES:
        return Role.SETUP
    if path in compat.DISPATCH_FILES:
        return Role.INSIDE_OP
    if (path, function) == compat.COMPILED_CALL:
        return Role.COMPILED_CALL
    if path.startswith(compat.PLUMBING_FILES):
        return Role.PLUMBING
    if path == "nn/modules/module.py" and function not in compat.MODULE_METHODS_WITH_OPS:
        return Role.PLUMBING
    return Role.FOLLOWED


def _uses_torch(frame: FrameType) -> bool:
    """Whether a library's module imports anything of torch. Tokenizers and decoders are not followed."""
    for value in list(frame.f_globals.values()):
        if type(value) is type(sys):
            home = vars(value).get("__name__")
        else:
            home = vars(value).get("__module__") if issubclass(type(value), type) else None
        if isinstance(home, str) and home.partition(".")[0] == "torch":
            return True
    return False
