"""Every private torch name that torchtidy touches, used as `compat.name`.

No private name is read until it is needed, so one that a release renames breaks only the feature that
uses it, with an `UnsupportedTorch` that says which.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchtidy.compat.binding import UnsupportedTorch as UnsupportedTorch
from torchtidy.compat.binding import bind

# Each file, and what stops working without the names in it.
_SUBJECTS = {
    "autograd": "following backward",
    "compiled": "profiling beside torch.compile",
    "dispatch": "replaying and rewriting ops",
    "dynamo": "optimize",
    "dynamo_tracer": "optimize",
    "frames": "placing ops in the source",
    "fx": "rewriting FX graphs",
    "isolation": "measuring beside the running program",
    "loading": "watching DataLoaders",
    "memory": "following memory",
    "modules": "following modules",
    "profiler": "recording a step",
}

if TYPE_CHECKING:
    from torchtidy.compat.autograd import *  # noqa: F403
    from torchtidy.compat.compiled import *  # noqa: F403
    from torchtidy.compat.dispatch import *  # noqa: F403
    from torchtidy.compat.dynamo import *  # noqa: F403
    from torchtidy.compat.dynamo_tracer import *  # noqa: F403
    from torchtidy.compat.frames import *  # noqa: F403
    from torchtidy.compat.fx import *  # noqa: F403
    from torchtidy.compat.isolation import *  # noqa: F403
    from torchtidy.compat.loading import *  # noqa: F403
    from torchtidy.compat.memory import *  # noqa: F403
    from torchtidy.compat.modules import *  # noqa: F403
    from torchtidy.compat.profiler import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        for subject, feature in () if name.startswith("_") else _SUBJECTS.items():
            members = vars(import_module(f"{__name__}.{subject}"))
            if name in members:
                return globals().setdefault(name, bind(members[name], feature))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
