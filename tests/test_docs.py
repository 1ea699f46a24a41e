"""The manual's Python runs, and its links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from rlweave import load_policy
from rlweave.runs import diagnose
from tests import reference

ROOT = Path(__file__).parent.parent
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def save_named_blocks(page):
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)


@pytest.mark.parametrize(
    ("page", "code"),
    [
        pytest.param(page, code, id=f"{page.stem}-{k}")
        for page in PAGES
        for k, code in enumerate(blocks(page, "python"))
    ],
)
def test_a_code_block_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    save_named_blocks(page)
    Path("block.py").write_text(code)
    names = runpy.run_path("block.py", run_name="__main__")
    assert names["__name__"] == "__main__"


@pytest.mark.slow
def test_the_tutorials_commands_do_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    save_named_blocks(page := ROOT / "docs" / "tutorial.md")
    subprocess.run(["bash", "-ec", "".join(blocks(page, "sh"))], check=True)
    assert not diagnose("runs/room")
    assert diagnose("runs/rash")[-1].seen.endswith("It has clearly become worse.")
    warm, thrifty = load_policy("runs/room"), load_policy("runs/thrifty")
    assert warm.act([15.0, 0.0]) > 3_600 and warm.act([25.0, 10.0]) < 400
    assert thrifty.act([15.0, 0.0]) < 400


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
