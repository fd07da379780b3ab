"""`stamp.py TAG REPOSITORY` makes a release's image the default of the charts and the CLI."""

import json
import re
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def stamp(tag: str, repository: str) -> str | None:
    """Returns an error's message."""
    version = runpy.run_path(str(ROOT / "vk/__init__.py"))["__version__"]
    if tag != f"v{version}":
        return f"error: the tag is {tag}, but vk/__init__.py has {version}. Make them agree."
    for chart in (ROOT / "charts").iterdir():
        _set(chart / "values.yaml", "image", f"{repository}:{version}")
        _set(chart / "Chart.yaml", "version", version)
        _set(chart / "Chart.yaml", "appVersion", version)
    return None


def _set(file: Path, key: str, value: str) -> None:
    line = f"{key}: {json.dumps(value)}"
    file.write_text(re.sub(rf"(?m)^{key}: .*", lambda _: line, file.read_text()))


if __name__ == "__main__":
    sys.exit(stamp(*sys.argv[1:]))
