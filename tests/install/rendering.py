"""Rendering the charts with real helm and no cluster."""

import json
import subprocess

import yaml

from tests.lab import tools
from vk.peering.rights import chart_folder

CHART = chart_folder("vk")
BASE = {"image": "vk:1", "consumerId": "0123abcd", "offload": ["default", "ci=builds"]}


def template(name="edge", major=4, chart=CHART, base=BASE, kube="1.30.0", **given):
    namespace = given.pop("namespace", "home")
    command = [tools.helm(major), "template", name, chart, f"--namespace={namespace}", "--values=-"]
    command.append(f"--kube-version={kube}")
    command += [f"--api-versions={each}" for each in given.pop("apis", ())]
    return subprocess.run(command, input=json.dumps(base | given), capture_output=True, text=True)


def render(*kinds, **given):
    done = template(**given)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return [each for each in objects if not kinds or each["kind"] in kinds]


def essence(objects):
    """Each object by its place, without the labels and annotations that helm's have."""
    return {
        (each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): (
            each | {"metadata": each["metadata"]["labels"]["vk/peering"]}
        )
        for each in objects
    }
