"""How long the command takes to start."""

import subprocess
import sys
from functools import partial

from tests.bench.scenario import OTHER, interleave, timed
from tests.lab.options import ROOT

REPEATS = 4  # Of the rounds, which are short.


def python(*arguments, source=ROOT):
    command = [sys.executable, *arguments]
    return timed(partial(subprocess.run, command, cwd=source, check=True, capture_output=True))


def run(options):
    contenders = {
        "vk": partial(python, "-m", "vk", "--help"),
        "python -c pass": partial(python, "-c", "pass"),
    }
    if options.other:
        contenders[OTHER] = partial(contenders["vk"], source=options.other.source)
    rounds = interleave(options.rounds * REPEATS, contenders)
    yield rounds.row("vk --help", "ms", "ms", adds=True, at_most=150)
