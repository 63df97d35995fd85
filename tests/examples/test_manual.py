"""What the manual cites exists, and what it quotes is what the examples say. `mkdocs build --strict` checks links."""

import ast
import re
import runpy
import textwrap

import samebits_client
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = ("benchmarks", "client", "examples", "k8s", "parity_service", "proto", "samebits", "tests")
SOURCE_FOLDERS += ("trainer_service",)
# A path in backticks, such as `samebits/batch.py`, or with a name in that file, such as `samebits/batch.py::Batch`.
CITATION = re.compile(rf"`(?:python )?((?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*)(?:::([\w.]+))?`")
QUOTATION = re.compile(r"<!-- from (\S+) -->\n```\w*\n(.*?)```", re.DOTALL)


def names_defined_by(statement):
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.AnnAssign):
        return [ast.unparse(statement.target)]
    if isinstance(statement, ast.Assign):
        return [ast.unparse(target) for target in statement.targets]
    return []


def defines(file, dotted_name):
    """Whether the file itself defines a name, such as `Batch` or `Batch.packed`. Importing it does not count."""
    scope = ast.parse(file.read_text())
    for name in dotted_name.split("."):
        matches = [statement for statement in getattr(scope, "body", []) if name in names_defined_by(statement)]
        if not matches:
            return False
        scope = matches[0]
    return True


def contains_lines(text, quoted):
    """Whether the quoted lines follow each other in the text, at any indentation."""
    lines = text.splitlines(keepends=True)
    count = len(quoted.splitlines())
    return any(textwrap.dedent("".join(lines[start : start + count])) == quoted for start in range(len(lines)))


def test_every_path_and_name_that_the_manual_cites_exists():
    citations = [(page, path, name) for page in PAGES for path, name in CITATION.findall(page.read_text())]
    assert any(name for _, _, name in citations)
    missing = []
    for page, path, name in citations:
        if not (ROOT / path).exists():
            missing.append(f"{page.name}: {path}")
        elif name and not defines(ROOT / path, name):
            missing.append(f"{page.name}: {path}::{name}")
    assert missing == []


def test_every_quotation_is_in_its_example():
    quotations = [quotation for page in PAGES for quotation in QUOTATION.findall(page.read_text())]
    assert quotations
    stale = [quoted for path, quoted in quotations if not contains_lines((ROOT / path).read_text(), quoted)]
    assert stale == []


def test_every_page_that_the_source_cites_exists():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py")]
    files += (ROOT / "proto").rglob("*.proto")
    cited = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert cited
    assert [page for page in cited if not (ROOT / page).exists()] == []


def test_the_sdk_reference_lists_every_public_name():
    listed = re.findall(r"^::: samebits_client\.(\w+)$", (ROOT / "docs" / "sdk.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(samebits_client.__all__)


def test_the_chart_shows_the_figures_of_its_page():
    script = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))
    rows = script["first_table"]((ROOT / "docs" / "performance.md").read_text())
    assert rows[0].work.startswith("A step")
    assert script["chart"](rows) == script["CHART"].read_text()
