import argparse
import importlib
import json
import sys
from pathlib import Path

from tests.bench import report

SCENARIOS = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench", description="Measure vk beside its alternatives."
    )
    parser.add_argument("--only", action="append", choices=SCENARIOS, help="repeatable")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the work in a round")
    options = parser.parse_args()
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above zero")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def main():
    options = parse_options()
    rows = []
    try:
        for name in options.only or SCENARIOS:
            for row in importlib.import_module(f"tests.bench.bench_{name}").run(options):
                print(f"measured: {row.work}", file=sys.stderr)
                rows.append(row)
    finally:  # A scenario that fails does not cost the figures before it.
        if rows:
            report.show(rows)
            if options.json:
                options.json.write_text(json.dumps(report.as_json(rows, options), indent=1) + "\n")


if __name__ == "__main__":
    main()
