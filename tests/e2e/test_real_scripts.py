"""The scripts of the workflow for real k3s and RKE2, run on the lab as on anybody's clusters."""

import os
import sys

import pytest

from tests.lab import image
from tests.lab.manifests import LAB_IMAGE

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def run(lab):
    """`run("scenario", ...)` runs that script as the workflow does, and returns the process."""
    environment = {"TEST_IMAGE": LAB_IMAGE, "VENV": sys.prefix, "CI": "true"}
    for context in ("consumer", "provider"):
        file = lab.folder / f"{context}-alone.yaml"
        view = ("config", "view", "--minify", "--flatten", f"--context={context}")
        file.write_text(lab.run("kubectl", *view).stdout)
        environment[f"{context.upper()}_KUBECONFIG"] = os.fspath(file)
    return lambda script, *arguments, **keywords: lab.run(
        f".ci/real/{script}", *arguments, env=environment, timeout=1500, **keywords
    )


def test_the_scenario_passes(lab, run):
    assert "ok: the node is gone" in run("scenario", lab.options.distro, image.load(lab)).stdout


def test_the_scenario_refuses_a_consumer_that_would_prove_nothing(lab, consumer, run):
    distro, node = lab.options.distro, consumer.node.name
    done = run("scenario", "rke2" if distro == "k3s" else "k3s", "unused", check=False)
    assert done.returncode and "FAILED: the consumer is" in done.stderr

    def annotate(flags):
        consumer.patch(
            "node", node, {"metadata": {"annotations": {f"{distro}.io/node-args": flags}}}
        )

    annotate('["server","--egress-selector-mode","disabled"]')
    try:
        done = run("scenario", distro, "unused", check=False)
    finally:
        annotate('["server"]')
    assert done.returncode and "FAILED: its egress selector" in done.stderr


def test_the_end_to_end_tests_pass_without_the_labs_controls(run):
    print(run("tests", "-q", "-ra", "-p", "no:cacheprovider").stdout)
