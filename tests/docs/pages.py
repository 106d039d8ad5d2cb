"""The manual's pages, and the examples in them."""

import re

from tests.support import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])


def blocks(page, language):
    """The code in a page's fences of one language. `page` is a path, or one from docs/."""
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def everywhere(language):
    """The same for all pages, by a name that says where each is."""
    return {
        f"{page.relative_to(ROOT)}-{number}": code
        for page in PAGES
        for number, code in enumerate(blocks(page, language))
    }
