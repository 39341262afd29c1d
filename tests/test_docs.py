import re
import shlex
import sys
from importlib import import_module

import pytest
from support import ROOT, run

from smoothrate._runkit.command import _parse

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["smoothrate", "estimators", "grokadd"])
def test_the_examples_of_a_guide_run_as_one_script(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text("\n".join(blocks))
    printed = run("example", cwd=tmp_path, env={"MPLBACKEND": "Agg"}).stdout
    assert printed.strip()
    assert "failed" not in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def commands():
    text = "\n".join(page.read_text() for page in PAGES)
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    return sorted(set(re.findall(r"-m ((?:smoothrate|grokadd)\.[^&\n]*)", blocks)))


@pytest.mark.parametrize("command", commands())
def test_the_commands_shown_have_flags_that_exist(command, monkeypatch):
    monkeypatch.setattr(sys, "argv", words := shlex.split(command, comments=True))
    kind = import_module(words[0]).Flags
    assert isinstance(_parse(kind, words[0]), kind)


@pytest.mark.parametrize("package", ["smoothrate", "grokadd"])
def test_the_api_page_lists_every_export(package):
    section = (ROOT / "docs/api.md").read_text().split(f"## {package}")[1].split("## ")[0]
    assert [name for name in import_module(package).__all__ if f"`{name}`" not in section] == []
