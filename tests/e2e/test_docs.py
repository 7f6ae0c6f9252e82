"""The manual's code runs, and its links and excerpts are current."""

import os
import re
from pathlib import Path

import pytest
from ranks import on_ranks
from trainers import as_launched

import shardwright as sw

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page, folder):
    """From a file, as a user's script would be."""
    namespace = {"__name__": "__main__"}
    exec(compile("\n".join(blocks(page, "python")), str(folder / "page.py"), "exec"), namespace)
    return namespace


@pytest.mark.fallback
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_code_runs_on_two_ranks(page, tmp_path):
    def work(mesh):
        os.chdir(tmp_path)
        as_launched(mesh)
        run(page, tmp_path)

    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    on_ranks({"ranks": 2}, work)


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_files_that_are_named_exist():
    files = {path.as_posix() for folder in ROOT.glob("[a-z]*") for path in folder.rglob("*.py")}
    files |= {path.as_posix() for path in ROOT.glob("*.py")}
    for page in PAGES:
        for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name} names {name}"


def test_the_readme_lists_every_page_and_the_api_every_name():
    readme, api = (ROOT / "README.md").read_text(), (ROOT / "docs/api.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in sw.__all__ if f"sw.{name}" not in api] == []


def test_the_walk_through_shows_real_output(tmp_path):
    page = ROOT / "docs/architecture.md"
    report = run(page, tmp_path)["report"]
    output = "".join(map(report.ir, report.stages)) + report.source
    lines = "".join(blocks(page, "mlir") + blocks(page, "text")).splitlines()
    assert len(lines) > 10 and [line for line in lines if line not in output] == []
