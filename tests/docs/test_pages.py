"""The manual's links lead somewhere, and its look-up pages keep up with the code."""

import os
import re
from pathlib import Path

from scripts import reference
from tests.docs.reader import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCES = ("authsrv", "bench", "deploy", "examples", "scripts", "templates", "tests")


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose_of(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def links_of(page):
    links = re.findall(r'(?:\]\(|src=")([^)"]+)', prose_of(page))
    return [link for link in links if not link.startswith(("https:", "http:", "mailto:"))]


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in PAGES
        for link in links_of(page)
        if not resolves(link, page.parent, page)
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}
    assert set(PAGES[1:]) - linked == set()


def test_every_page_that_the_code_names_exists():
    files = [file for file in ROOT.iterdir() if file.is_file()]
    for source in SOURCES:
        for folder, subfolders, names in os.walk(ROOT / source):
            subfolders[:] = set(subfolders) - {"node_modules", "__pycache__"}
            files += [Path(folder, name) for name in names]
    named = {
        (link, str(file.relative_to(ROOT)))
        for file in files
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text("latin-1"))
    }
    assert ("docs/reference/settings.md", "authsrv/core/environment.py") in named
    assert [each for each in named if not resolves(each[0], ROOT)] == []


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in reference.pages().items() if path.read_text() != text]
    assert not stale, f"Run `{reference.REGENERATE}`, and commit the result."


def test_the_architecture_page_names_every_feature_and_only_modules_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    modules = [str(path) for top in ("authsrv", "tests") for path in ROOT.glob(f"{top}/**/*.py")]
    named = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert [name for name in named if not any(path.endswith(name) for path in modules)] == []
    features = [path.parent.name for path in ROOT.glob("authsrv/domain/*/__init__.py")]
    assert [name for name in features if f" {name}/" not in text] == []
