"""Default values for the environment variables that PyTorch reads on import.

They are not set if PyTorch is already imported, and never override the user's values.
"""

import os
import sys

_HUGE_PAGES_VARIABLE = "THP_MEM_ALLOC_ENABLE"
# OpenMP's default is 300,000. A thread that spin-waits that long for a preempted thread occupies
# the core on which the preempted thread could resume.
_OPENMP_SPIN_COUNT = 500


def configure_environment() -> None:
    if "torch" in sys.modules:
        return
    os.environ.setdefault(_HUGE_PAGES_VARIABLE, "1")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_OPENMP_SPIN_COUNT))


def are_huge_pages_enabled() -> bool:
    return os.environ.get(_HUGE_PAGES_VARIABLE) == "1"
