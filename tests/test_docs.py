import doctest
import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from typer.main import get_command

from sb3_dqn_lessons.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def find_samples(page):
    """Return each Python sample, with the text that the page says it prints."""
    return re.findall(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page.read_text("utf-8"), re.DOTALL | re.M)


def matches_stated_output(stated, printed):
    return bool(stated) and doctest.OutputChecker().check_output(stated, printed, doctest.ELLIPSIS)


def test_different_or_missing_output_does_not_match():
    assert matches_stated_output("full 100\nscore ...\n", "full 100\nscore 7\n")
    assert not matches_stated_output("full 100\nscore ...\n", "full 67\nscore 7\n")
    assert not matches_stated_output("", "")


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if find_samples(page)], ids=lambda page: page.name)
def test_the_samples_print_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for sample, stated in find_samples(page):
        exec(compile(sample, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert matches_stated_output(stated, printed), printed


def test_the_readmes_samples_print_what_it_says_in_jupyter(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other tests, torch's threads spend their time waiting
    cells = [nbformat.v4.new_code_cell(source) for source, _ in find_samples(PAGES[0])]
    NotebookClient(nbformat.v4.new_notebook(cells=cells), resources={"metadata": {"path": tmp_path}}).execute()
    for cell, (_, stated) in zip(cells, find_samples(PAGES[0]), strict=True):
        printed = "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
        assert matches_stated_output(stated, printed), printed
    assert (tmp_path / "runs/stubborn/report.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_and_samples_fit_100_columns(page):
    text = page.read_text("utf-8")
    lines = (
        re.findall(r"^\|.*", text, re.M) + "".join(re.findall(r"^```.*?^```\n", text, re.DOTALL | re.M)).splitlines()
    )
    assert [line for line in lines if len(re.sub(r"\]\([^)]*\)", "", line)) > 100] == []


def find_headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_parse(page):
    text, commands = page.read_text("utf-8"), get_command(app).commands
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not heading or heading in find_headings(linked), heading
    for name, words in re.findall(r"^dqn-lessons (\w+)([^#\n]*)", text, re.MULTILINE):
        assert commands[name].make_context(name, words.split()).params


def test_every_tensorboard_tag_is_documented():
    source = "".join(
        path.read_text("utf-8")
        for directory in ("callbacks", "sb3_dqn_lessons")
        for path in (ROOT / directory).rglob("*.py")
    )
    tags = set(re.findall(r'"((?:train|rollout|eval|episode|value|health|mean|mean_band)/\w+)"', source))
    manual = (ROOT / "docs/tensorboard.md").read_text("utf-8")
    assert len(tags) > 15
    assert not {tag for tag in tags if f"`{tag}`" not in manual}
