"""The manual's Python runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from tests import reference

ROOT = Path(__file__).parent.parent
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "code",
    [pytest.param(c, id=f"{p.stem}-{k}") for p in PAGES for k, c in enumerate(blocks(p, "python"))],
)
def test_a_code_block_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("block.py").write_text(code)
    names = runpy.run_path("block.py", run_name="__main__")
    assert names["__name__"] == "__main__"


def test_the_readme_shows_the_tested_example_and_the_command_that_ci_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = ROOT / "README.md"
    one_call, by_hand = blocks(readme, "python")
    assert by_hand == (ROOT / "examples" / "quickstart.py").read_text()
    exec(one_call.replace("20_000", "1_000"), names := {})
    assert names["run"].path.is_dir()
    (command,) = [line for line in "".join(blocks(readme, "sh")).splitlines() if "pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_code_fences_are_closed(page):
    fences = re.findall(r"^```.*", page.read_text(), re.M)
    assert fences[1::2] == ["```"] * len(fences[::2])


def test_the_reference_is_what_the_declarations_say():
    assert reference.PAGE.read_text() == reference.page(), "run: python -m tests.reference"
