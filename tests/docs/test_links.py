"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import collections
import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import FENCED, PAGES


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ +(.+)", prose(page), re.M):
        name = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.strip().lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")([^\s)"]+)', text):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if url.scheme:
            continue
        if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert not list(broken_links(page))


def test_a_missing_file_picture_or_heading_is_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `run`'s folder\n```sh\n# comment\n```\n`f[0](x)` [web](https://example.org)\n"
        '[good](a.md#the-runs-folder) [file](b.md) [heading](#comment) <img src="c.png">'
    )
    assert list(broken_links(page)) == ["b.md", "#comment", "c.png"]
