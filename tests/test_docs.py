import re

import pytest
from support import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["smoothrate", "grokadd"])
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
