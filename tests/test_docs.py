import re
import runpy
from pathlib import Path

import ckptjobs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_options_page_is_what_the_code_says():
    assert (ROOT / "docs" / "options.md").read_text() == runpy.run_path(f"{ROOT}/docs/options.py")["page"]()


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()) for page in PAGES}
    assert not [(page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()]
    assert {ROOT / link for link in links[PAGES[0]]} >= set(PAGES[1:])


def test_links_to_a_section_find_its_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    lost = [
        (page.name, file, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
        if anchor not in anchors(page.parent / file if file else page)
    ]
    assert not lost


def test_each_public_name_exists_and_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    assert all(getattr(ckptjobs, name) and name in page for name in ckptjobs.__all__)
