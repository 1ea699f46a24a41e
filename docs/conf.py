"""The manual as a site. From the project's root: sphinx-build -W -c docs . build/site"""

from pathlib import Path
from typing import Any

project = "rlweave"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", "rlweave"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md", "tests/faults/README.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
default_role = "code"
autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_typehints, autodoc_preserve_defaults = "none", True
autodoc_inherit_docstrings = False


def _add_contents(app: Any, name: str, source: list[str]) -> None:
    """The README is the first page, and the sidebar has the pages in its order."""
    if name == root_doc:
        root, table = Path(app.srcdir), source[0].partition("## Manual")[2]
        pages = [
            x.relative_to(root).as_posix()
            for each in include_patterns[1:]
            for x in root.glob(each.replace("**", "**/*"))
        ]
        pages.sort(key=lambda page: (page not in table, table.find(page), page))
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def _add_index(app: Any, error: Exception | None) -> None:
    if error is None:
        Path(app.outdir, "index.html").write_bytes(Path(app.outdir, "README.html").read_bytes())


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)
    app.connect("build-finished", _add_index)
