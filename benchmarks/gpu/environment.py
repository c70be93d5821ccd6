"""Sets up `make test-cuda` around the torch that is already there, with no network. Needs only pip.

python -m benchmarks.gpu.environment download WHEELS 3.12    # on a machine with a network
python -m benchmarks.gpu.environment install WHEELS VENV     # on the one with the GPU
"""

import configparser
import re
import site
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_FOR_THE_CHECKS = ["hypothesis", "pytest", "transformers>=4.45"]
# These depend on torch, which pip would download too. Their other needs are listed by hand.
_BUILT_ON_TORCH = {"accelerate": ["huggingface-hub", "psutil", "pyyaml", "safetensors"]}
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def download(wheels: str, python_version: str) -> None:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    ours = config["options"]["install_requires"].strip().splitlines()
    wanted = [each for each in ours if not re.match(r"torch\b", each)] + _FOR_THE_CHECKS + ["setuptools>=68"]
    wanted += [need for needs in _BUILT_ON_TORCH.values() for need in needs]
    target = [
        "--only-binary=:all:",
        f"--python-version={python_version}",
        *(f"--platform={it}" for it in _PLATFORMS),
    ]
    _pip(sys.executable, "download", "--dest", wheels, *target, *wanted)
    _pip(sys.executable, "download", "--dest", wheels, *target, "--no-deps", *_BUILT_ON_TORCH)


def install(wheels: str, folder: str) -> None:
    """Makes a venv that sees this Python's packages, and adds from the wheels only what is missing."""
    if find_spec("torch") is None:
        sys.exit(f"{sys.executable} has no torch: name a Python that has, as in make test-cuda PYTHON=...")
    if not Path(wheels).is_dir():
        sys.exit(f"{wheels} does not exist: run `make cuda-wheels` on a machine with a network, and bring it")
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = Path(folder).glob("lib/python*/site-packages")
    # --system-site-packages would miss the packages of a Python that is itself a venv.
    outer = [path for path in (site.getusersitepackages(), *site.getsitepackages()) if path in sys.path]
    (packages / "outer.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in outer)
    )
    offline = ["--no-index", "--find-links", wheels, "--no-compile"]
    _pip(
        f"{folder}/bin/python",
        "install",
        *offline,
        "--editable",
        str(ROOT),
        *_FOR_THE_CHECKS,
        *_BUILT_ON_TORCH,
    )


def _pip(python: str, *arguments: str) -> None:
    if code := subprocess.call([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]):
        sys.exit(code)


if __name__ == "__main__":
    {"download": download, "install": install}[sys.argv[1]](*sys.argv[2:])
