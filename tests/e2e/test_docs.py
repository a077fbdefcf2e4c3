"""The manual's links lead somewhere, and so do the source's pointers into the manual."""

import re
import subprocess

import pytest
from support.program import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for heading in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE):
        first = anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found.add(anchor)
    return found


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    return [link for link in links(page) if not resolves(link, page)]


def test_a_missing_file_or_heading_counts_as_a_broken_link(tmp_path):
    (tmp_path / "b.md").write_text("# C++ and `C`\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["b.md", "b.md#c-and-c", "b.md#twice-1", "#top", "https://example.com/a.md"]
    bad = ["c.md", "b.md#twice-2", "b.md#comment", "#twice"]
    page = tmp_path / "a.md"
    page.write_text("# Top\n`f[0](x)` " + " ".join(f"[`a`\nb]({link})" for link in good + bad))
    assert broken_links(page) == bad


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link for link in links(ROOT / "README.md")}


def test_the_paths_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`([a-z_]+/[a-z\d_/.]*)`", prose(ROOT / "docs/contributing.md"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_that_the_source_names_exists():
    if not (ROOT / ".git").exists():
        pytest.skip("only a git checkout says which files are source")
    pattern = r"(?<![\w/.])docs/[\w/-]+\.\w+(#[\w-]+)?"
    search = ["git", "-c", "safe.directory=*", "grep", "--untracked", "-IoP", pattern]
    found = subprocess.run(search, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    named = [line.rsplit(":", 1) for line in found.splitlines()]
    assert [(file, path) for file, path in named if not resolves(path, ROOT / "README.md")] == []
