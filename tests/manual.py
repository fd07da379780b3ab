"""Reading the manual's pages."""

import re

from tests.lab.options import ROOT

DOCS = ROOT / "docs"


def steps(guide):
    """The shell commands of each numbered section of a guide, as one script a section."""
    sections = re.split(r"^## ", (DOCS / f"guide/{guide}.md").read_text(), flags=re.MULTILINE)
    return [
        "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
        for section in sections
        if re.match(r"\d+\. ", section)
    ]
