import argparse
import compileall
import importlib
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from tests.bench import report
from tests.bench.scenario import NO_WORSE
from tests.lab.options import ROOT, LabError
from tests.lab.release import Release

SCENARIOS = {
    path.stem.removeprefix("bench_").replace("_", "-"): f"tests.bench.{path.stem}"
    for path in sorted(Path(__file__).parent.glob("bench_*.py"))
}


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench", description="Measure vk beside its alternatives."
    )
    parser.add_argument("--only", action="append", choices=SCENARIOS, help="repeatable")
    parser.add_argument("--against", metavar="COMMIT", help="also measure this commit of vk")
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("bench.json"),
        metavar="FILE",
        help="where every sample goes; default: bench.json",
    )
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the work in a round")
    parser.add_argument(
        "--pods",
        type=int,
        nargs=3,
        default=[100, 500, 5000],
        metavar=("FEW", "SOME", "MANY"),
        help="the sizes of the bursts; default: 100 500 5000",
    )
    options = parser.parse_args()
    if not all(size > 0 for size in (options.rounds, options.scale, *options.pods)):
        parser.error("--rounds, --scale and --pods must be above zero")
    if not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def measure(options):
    with TemporaryDirectory() as folder:
        options.other = options.against and Release(Path(folder), options.against)
        # As an installation does. Otherwise each start of vk might be timed with its compilation.
        for source in (ROOT, *([options.other.source] if options.other else [])):
            for package in ("vk", "tunnel"):
                compileall.compile_dir(source / package, quiet=1)
        for name in options.only or SCENARIOS:
            for row in importlib.import_module(SCENARIOS[name]).run(options):
                if options.against != row.saving_on:
                    row.of_other = NO_WORSE
                yield row


def main():
    options = parse_options()
    rows, load = [], os.getloadavg()[0]
    print(f"The load is {load:.1f}. Figures mean little on a busy machine.", file=sys.stderr)
    try:
        for row in measure(options):
            print(f"measured: {row.work}", file=sys.stderr)
            rows.append(row)
    except LabError as error:
        sys.exit(f"error: {error}")
    finally:  # A scenario that fails does not cost the figures before it.
        if rows:
            report.show(rows, options.against)
            figures = report.as_json(rows, options, load)
            # orjson writes an infinite ratio as null, where json would write invalid JSON.
            options.json.write_bytes(orjson.dumps(figures, option=orjson.OPT_INDENT_2) + b"\n")


if __name__ == "__main__":
    main()
