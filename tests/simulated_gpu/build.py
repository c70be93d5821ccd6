"""Compiles the simulated GPU against the CUDA headers that come with this Python's torch."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCES = sorted((Path(__file__).parent / "src").iterdir())
BUILDS = Path(__file__).resolve().parents[2] / "build" / "simulated-gpu"

# Functions of these libraries that `src` does not define do nothing, and succeed.
_REPLACED = re.compile(r"(__cuda|cuda|cublas|cudnn|cufft|cupti|nccl)[A-Z]\w+")
# These need no device, so NVIDIA's own libraries answer.
_LEFT_REAL = re.compile(
    r"(cublasLt|cudnn|cupti|nccl)Get(Version|CudartVersion|Property|CallbackName|ResultString)"
    r"|(cuda|cudnn|nccl)Get(Last)?Error(String|Name)|ncclGetLastError"
)


def environment():
    """The environment in which a process, and every process that it starts, sees the simulated GPU."""
    library = _library()
    return os.environ | {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Choices tuned on made-up times must not reach a real card's caches.
        "TRITON_CACHE_DIR": str(library.parent / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(library.parent / "inductor"),
    }


def _library():
    inputs = b"".join(path.read_bytes() for path in (*SOURCES, Path(__file__)))
    folder = BUILDS / f"torch-{version('torch')}-{hashlib.sha256(inputs).hexdigest()[:12]}"
    library = folder / "libcuda.so.1"
    if not library.exists():
        _compile(library)
    return library


def _compile(library):
    packages = Path(find_spec("torch").origin).parents[1]
    cuda = packages / "nvidia/cu13/include"
    if platform.machine() != "x86_64" or not cuda.is_dir() or not shutil.which("g++"):
        sys.exit("the simulated GPU needs x86-64 Linux, g++ and a CUDA 13 build of torch from PyPI")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as name:
        scratch = Path(name)
        # The runtime's wheel lacks these headers, and Triton's has them.
        (scratch / "crt").symlink_to(packages / "triton/backends/nvidia/include/crt")
        (scratch / "rest.c").write_text(_fallbacks(packages / "torch/lib", cuda / "cuda.h"))
        includes = [f"-isystem{path}" for path in (cuda, packages / "nvidia/cudnn/include", scratch)]
        flags = ["-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        sources = [path for path in SOURCES if path.suffix == ".cpp"]
        output = scratch / library.name
        subprocess.run(["g++", *flags, *includes, *sources, scratch / "rest.c", "-o", output], check=True)
        output.replace(library)


def _fallbacks(torch_libraries, driver_header):
    listing = subprocess.check_output(["nm", "-Duj", *torch_libraries.glob("lib*.so")], text=True)
    imported = {line.partition("@")[0] for line in listing.splitlines()}
    names = {name for name in imported if _REPLACED.fullmatch(name) and not _LEFT_REAL.fullmatch(name)}
    # The driver's functions are looked up while the program runs, so no library lists them.
    names |= set(re.findall(r"\bcu[A-Z]\w+", driver_header.read_text()))
    return "".join(
        f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in sorted(names)
    )
