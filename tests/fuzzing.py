"""Running an atheris fuzzer from a test."""

import subprocess
import sys
from pathlib import Path

import pytest

RUNS = 200_000


def fuzz(module, corpus):
    """The fuzzer's output, after `RUNS` inputs grown from the files in `corpus`."""
    pytest.importorskip("atheris", reason="atheris is built only for some platforms")
    flags = [f"-runs={RUNS}", "-seed=1", "-max_len=1024", f"-artifact_prefix={corpus}/"]
    return subprocess.run(
        [sys.executable, "-m", module, *flags, corpus],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout[-4000:]
