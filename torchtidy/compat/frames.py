"""Torch's files and functions as a stack shows them. Paths are relative to its package."""

COMPILER_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py")
# Files and folders whose ops are their caller's.
PLUMBING_FILES = (
    "_VF.py",
    "_dynamo/",
    "_inductor/",
    "_jit_internal.py",
    "_library/",
    "_ops.py",
    "_subclasses/",
    "autograd/grad_mode.py",
    "autograd/profiler.py",
    "overrides.py",
    "profiler/",
    "utils/_pytree.py",
    "utils/data/sampler.py",
)
# Python that runs inside an op, besides each `__torch_dispatch__`.
DISPATCH_FILES = ("distributed/tensor/_dispatch.py",)
MODULE_METHODS_WITH_OPS = ("zero_grad", "convert", "_apply", "_load_from_state_dict", "_save_to_state_dict")
COMPILED_CALL = ("_dynamo/eval_frame.py", "compile_wrapper")
OPTIMIZER_STEP = ("optim/optimizer.py", "wrapper")
COMPILED_BACKWARD_FOLDER = "_aot_autograd"
