import argparse
import re
import signal
import sys
from pathlib import Path

from tests.conformance import evidence, expected, images, programs, setups, specs
from tests.conformance.pool import Pool
from tests.conformance.score import Score
from tests.lab import Lab, host, tools
from tests.lab.options import LabError

NAMESPACES_EACH = 3  # For each spec that runs: some take two, and a deletion takes a while.
PARALLEL = 12
# A NetworkPolicy spec takes three namespaces, and keeps a core busy with its probes.
POLICY_NAMESPACES_EACH, POLICY_PARALLEL = 6, 2


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.conformance",
        description="Run Kubernetes' conformance specs with their pods on the virtual node.",
    )
    parser.add_argument("--setup", choices=setups.FLAGS, default="routed", help="default: routed")
    parser.add_argument("--all", action="store_true", help="also run those expected to fail")
    parser.add_argument("--focus", default="", metavar="REGEX", help="only specs that match")
    parser.add_argument(
        "--policies", action="store_true", help="run the NetworkPolicy specs in place of the others"
    )
    parser.add_argument(
        "--parallel",
        type=int,
        metavar="N",
        help=f"default: {PARALLEL}, or {POLICY_PARALLEL} with --policies",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/conformance"),
        metavar="FOLDER",
        help="where the logs go, in a folder named for the setup; default: build/conformance",
    )
    options = parser.parse_args()
    if options.parallel is None:
        options.parallel = POLICY_PARALLEL if options.policies else PARALLEL
    if options.parallel < 1:
        parser.error("--parallel must be above zero")
    try:
        options.focus = re.compile(options.focus)
    except re.error as error:
        parser.error(f"--focus is not a regular expression: {error}")
    return options


def run(options):
    if reason := host.obstacle():
        raise LabError(f"{reason}.\n{host.WHY_ROOT}")
    host.install_packages()
    folder = options.output.absolute() / options.setup
    folder.mkdir(parents=True, exist_ok=True)
    built = programs.build()
    names = specs.names(built, folder)
    causes = expected.failures(options.setup, names)
    names = [each for each in names if bool(re.search(specs.POLICIES, each)) == options.policies]
    if not (chosen := list(filter(options.focus.search, names))):
        raise LabError(f"none of the {len(names)} specs matches --focus.")
    score = Score()
    skipped = set() if options.all else causes.keys() & chosen
    for name in sorted(skipped):
        score.add(specs.Spec(name, "skipped"), cause=causes[name])
    if wanted := [name for name in chosen if name not in skipped]:
        for spec, facts in in_lab(options, built, folder, wanted):
            score.add(spec, cause=causes.get(spec.name), **facts)
    return score


def in_lab(options, built, folder, wanted):
    """Each spec's result, with what is known of its pods."""
    archive = images.archive(built)
    each = POLICY_NAMESPACES_EACH if options.policies else NAMESPACES_EACH
    with Lab(**setups.lab_options(options.setup), policies=options.policies) as lab:
        lab.load_image(archive)
        pool = Pool(lab.consumer, lab.folder / "pool", options.parallel * each)
        node = setups.prepare(lab, options.setup, pool)
        tools.say(f"running {len(wanted)} specs on {node}; see {folder}/ginkgo.log")
        with evidence.collecting(lab) as seen:
            results = specs.run(lab, built, folder, wanted, pool, options.parallel)
        setups.save_logs(lab, folder)
    if missing := set(wanted) - {spec.name for spec in results}:
        raise LabError(f"Ginkgo gave no result for {len(missing)} specs. See {folder}/ginkgo.log.")
    offloaded = options.setup != "real"
    (folder / "pods.tsv").write_text("".join(seen.rows(results)))
    for spec in results:
        misplaced = list(seen.misplaced(spec, node, offloaded=offloaded))
        has_pods = any(pod.node == node for pod in seen.of(spec).values())
        yield spec, {"has_pods": has_pods, "misplaced": misplaced}


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        score = run(parse_options())
    except (LabError, AssertionError) as error:
        return f"error: {error}"
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(*score.lines(), sep="\n")
    return 1 if score.unexpected else 0


if __name__ == "__main__":
    sys.exit(main())
