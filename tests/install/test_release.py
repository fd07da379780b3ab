"""What a tag publishes. The workflows themselves can run only on GitHub."""

import shutil
import subprocess
import sys

import pytest
import yaml

from tests.install.rendering import render
from tests.lab import tools
from tests.lab.options import ROOT
from vk import __version__
from vk.install import release

REPOSITORY = "registry.example/team/vk"
OWN = f"{REPOSITORY}:2.0.0"


def test_the_workflows_pass_actionlint():
    actionlint = tools.conda("actionlint", "actionlint 1.*") / "actionlint"
    files = sorted((ROOT / ".github/workflows").iterdir())
    done = subprocess.run([actionlint, *files], cwd=ROOT, capture_output=True, text=True)
    assert (len(files), done.returncode) == (3, 0), done.stdout + done.stderr


def test_the_scripts_for_real_clusters_pass_shellcheck():
    shellcheck = tools.conda("shellcheck", "shellcheck 0.*") / "shellcheck"
    done = subprocess.run([shellcheck, *(ROOT / ".ci/real").iterdir()], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


@pytest.fixture
def checkout(tmp_path):
    for name in (".ci", "charts", "tunnel", "vk"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def stamp(checkout, tag):
    command = [sys.executable, checkout / ".ci/stamp.py", tag, REPOSITORY]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_released_cli_and_its_charts_default_to_the_published_image(checkout):
    assert stamp(checkout, f"v{__version__}").returncode == 0
    wanted = f"{REPOSITORY}:{__version__}"
    code = "from vk.install import release; print(release.published_image())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=checkout).decode()
        == f"{wanted}\n"
    )
    for chart in ("vk", "vk-liqo"):
        (deployment,) = render("Deployment", chart=checkout / "charts" / chart, base={})
        assert deployment["spec"]["template"]["spec"]["containers"][0]["image"] == wanted


def test_a_tag_that_is_not_the_version_publishes_nothing(checkout):
    assert "Make them agree" in stamp(checkout, "v99.0.0").stderr
    assert yaml.safe_load((checkout / "charts/vk/values.yaml").read_text())["image"] == ""


@pytest.mark.parametrize(
    ("installed", "own", "reuse", "chosen"),
    [
        (None, "", False, f"vk:{__version__}"),
        (None, OWN, False, OWN),
        ("mine:1", "", False, "mine:1"),
        ("mine:1.0.0", OWN, False, "mine:1.0.0"),
        (f"{REPOSITORY}:1.0.0", OWN, False, OWN),
        (f"{REPOSITORY}:1.0.0", OWN, True, f"{REPOSITORY}:1.0.0"),
        (f"{REPOSITORY}:patched", OWN, False, f"{REPOSITORY}:patched"),
    ],
)
def test_only_an_earlier_releases_own_image_is_replaced_unasked(installed, own, reuse, chosen):
    assert release.default_image(installed, reuse=reuse, published=own) == chosen


def test_the_trial_of_an_image_is_placed_like_vk_and_is_no_replica():
    given = {"nodeSelector": {"pool": "a"}, "imagePullSecrets": [{"name": "registry"}]}
    (deployment,) = render("Deployment", **given)
    pod = release.trial_pod(deployment, "home")
    assert given.items() <= pod["spec"].items()
    assert pod["spec"]["containers"][0]["args"] == ["node", "--help"]
    assert (
        not deployment["spec"]["selector"]["matchLabels"].items()
        <= pod["metadata"]["labels"].items()
    )
