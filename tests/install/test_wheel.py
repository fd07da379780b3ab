import subprocess
import sys
import zipfile

from tests.lab import tools
from tests.lab.options import ROOT

RENDER = """
import asyncio
from vk.install import helm
from vk.peering.rights import chart_folder

async def render():
    return await (await helm.Helm.find()).template("vk", "home", "edge", {"image": "vk:1"})

print(chart_folder("vk"), asyncio.run(render()))
"""


def test_the_charts_work_from_the_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*")}

    assert files(site / "vk/charts") == files(ROOT / "charts")
    environment = {"PATH": str(tools.helm().parent)}
    output = subprocess.check_output([sys.executable, "-c", RENDER], cwd=site, env=environment)
    assert output.startswith(bytes(site / "vk/charts/vk"))
    assert b"kind: Deployment" in output
