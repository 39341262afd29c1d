"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import tyro
from matplotlib import pyplot

ROOT = Path(__file__).parent.parent
OUTSIDE = sorted(ROOT.glob("*.md"))  # of the site, which checks its own links
TEXT = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [*OUTSIDE, *sorted((ROOT / "docs").rglob("*.md"))]
}
# What a page says of its examples, as an expression in their names.
PROMISES = {
    "README.md": "result['transformer'].height < result['my MLP'].height "
    "and ax.get_title() == 'delayed' and test[-1] > 0.9",
    "docs/grokadd/grokking.md": "found.kind == 'delayed'",
    "docs/grokadd/helix.md": "ga.fit_helix(matrix).periodicity[0]['verdict'] == 'circle'",
    "docs/grokadd/own-code.md": "own_task.result['test']['accuracy'] > 0.8 "
    "and own_model.answer(['3,17', '12,5']) == [17, 12]",
}


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted({*PROMISES, *(page for page in TEXT if blocks("python", TEXT[page]))})
)
def test_the_examples_of_a_page_run_as_one_script(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # Rendering would take most of the time.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    pyplot.switch_backend("Agg")
    exec("\n".join(blocks("python", TEXT[page])), scope := {"__name__": "__main__"})
    pyplot.close("all")
    assert "failed" not in capsys.readouterr().out  # a sweep reports a failed fit, and goes on
    if page in PROMISES:
        assert eval(PROMISES[page], scope)


def commands():
    """Those in shell blocks, and those in running text with a flag and no PLACEHOLDER."""
    text = "\n".join(TEXT.values())
    lines = "\n".join(blocks("sh", text)).replace("\\\n", "").splitlines()
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    whole = (span for span in spans if " --" in span and not re.search(r"\s[A-Z…]", span))
    lines += [" ".join(span.split()) for span in whole]
    found = (re.search(r"(?:^|-m )(smoothrate|grokadd)[ .]([^&]*)", line) for line in lines)
    return sorted({shlex.join([m[1], *shlex.split(m[2], comments=True)]) for m in found if m})


@pytest.mark.slow
@pytest.mark.parametrize("command", commands())
def test_the_commands_shown_have_flags_that_exist(command):
    package, name, *flags = shlex.split(command)
    kind = import_module(f"{package}.{name}").Flags
    assert isinstance(tyro.cli(kind, args=flags, config=[tyro.conf.FlagCreatePairsOff]), kind)


@pytest.mark.parametrize("page", OUTSIDE, ids=lambda page: page.name)
def test_links_outside_the_site_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", TEXT[page.name]):
        assert (ROOT / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXT[target or page.name].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.slow
def test_the_site_builds_with_sound_links_and_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    reference = (tmp_path / "api.html").read_text(encoding="utf-8")
    for package in ("smoothrate", "grokadd"):
        names = import_module(package).__all__
        assert [name for name in names if f'id="{package}.{name}"' not in reference] == []
