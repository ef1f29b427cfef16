"""The manual's pages, and a way to run the Python in one."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.M | re.S)


def python_in(page):
    """Its Python blocks as one script, with each line at the number that it has in the page."""
    text, lines = page.read_text("utf-8"), []
    for block in FENCED.finditer(text):
        if block["language"] == "python":
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
            lines += [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
    return "\n".join(lines)


def run_as_script(code, path):
    """Returns its global names."""
    path.write_text(code, "utf-8")
    return runpy.run_path(str(path), run_name="__main__")
