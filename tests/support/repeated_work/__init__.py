from tests.support.repeated_work import chunks_and_siblings, loops, near_misses  # noqa: F401 (they register)
from tests.support.repeated_work.program import PROGRAMS, Program

__all__ = ["PROGRAMS", "Program"]
