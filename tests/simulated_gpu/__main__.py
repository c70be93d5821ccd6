"""`python -m tests.simulated_gpu ARGS` is `python ARGS` on the simulated GPU."""

import os
import sys

from tests.simulated_gpu.build import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
