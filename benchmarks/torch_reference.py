"""Step time against the PyTorch reference implementations, on a GPU if one is available."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path


def benchmark_torch_reference(flags: Namespace, work_directory: Path) -> None:
    methods = ["--methods", *flags.methods] if flags.methods else []
    command = "benchmarks.gpu", "--data", flags.data, "--no_tests", *methods
    subprocess.run([sys.executable, "-m", *command], check=True)
