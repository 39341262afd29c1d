import ast
import re
import subprocess
import sys
from dataclasses import fields
from importlib import import_module

import pytest
import torch
from support import FIXTURES, ROOT, call

import grokadd
import smoothrate

RATE, RUN = "smoothrate.rate_experiment", "grokadd.run"
STUDY, HELIX = "grokadd.study", "grokadd.helix"
COMMANDS = [RATE, "smoothrate.theory", "smoothrate.fit_curve", RUN, "grokadd.ask", STUDY, HELIX]
COMMANDS += ["grokadd.explain"]
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def modules_loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_defaults_and_loads_no_numerics(command):
    text, loaded = modules_loaded_by("-m", command, "--help")
    assert "default" in text
    assert "tyro" in loaded
    assert not loaded & {"numpy", "torch", "numba", "sympy", "matplotlib"}


@pytest.mark.parametrize("package", ["smoothrate", "grokadd"])
def test_each_command_is_a_subcommand_too(package, capsys):
    names = [command.split(".")[1] for command in COMMANDS if command.startswith(package)]
    assert sorted(import_module(f"{package}.__main__").COMMANDS) == sorted(names)
    assert call(package, names[0], "--seed", -1) == 2
    assert "seed is -1" in capsys.readouterr().err
    assert call(package, "nonsense") == 2
    assert names[0] in capsys.readouterr().err


@pytest.mark.slow
def test_the_sampler_loads_no_torch():
    code = "import smoothrate as sr; sr.sample_data(sr.sample_target(sr.Mixed([[1]]), 4), 9)"
    assert modules_loaded_by("-c", code)[1] & {"numba", "torch"} == {"numba"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags", "words"),
    [
        (RATE, "--a 1 0", "above 0"),
        (RATE, "--a nan", "nan"),
        (RATE, "--a 0.1", "terms"),
        (RATE, "--truncation 40", "terms"),
        (RATE, "--truncation 0", "truncation"),
        (RATE, "--sizes 256 512", "3 or more"),
        (RATE, "--sizes 256 512 -1", "-1"),
        (RATE, "--sizes 256 512 60000000 --channels 50", "length"),
        (RATE, "--noise 0", "noise"),
        (RATE, "--repeats many", "many"),
        (RATE, "--space besov", "mixed"),
        (RATE, "--estimators forest", "forest"),
        (RATE, "--estimators nowhere:make", "nowhere"),
        (RATE, "--refit mlp", "mlp"),
        (RATE, "--preset slow", "quick"),
        (RATE, "--preset smoothness --a 1", "--a"),
        (RATE, "--workers 1000", "cores"),
        (RATE, "--config missing.json", "missing.json"),
        (RATE, "--colour red", "--colour"),
        (RATE, "--piecewise --radius 8 --gap 0.3", "0.2957"),
        (RATE, "--piecewise --a 1", "radius"),
        (RATE, "--piecewise --radius 200 --beta 9", "beta"),
        (RATE, "--piecewise --importance loud", "level"),
        (RATE, "--gap 0.1", "--piecewise"),
        (RATE, "--preset approximation --sizes 8 16 32", "--sizes"),
        (RATE, "--preset approximation --a 0.1", "a†"),
        (STUDY, "everything", "depth"),
        (STUDY, "depth --recipe slow", "paper"),
        (STUDY, "curriculum --steps 1", "empty"),
        pytest.param(STUDY, "depth --device cuda", "no GPU", marks=without_gpu),
        (HELIX, "missing.csv", "missing.csv"),
        (HELIX, "missing.csv --periods 1", "period"),
        (HELIX, "missing.csv --patch", "run folder"),
        pytest.param(RATE, "--device cuda", "no GPU", marks=without_gpu),
        (RUN, "--width 30", "multiple of 4"),
        (RUN, "--width 1024 --layers 64", "width"),
        (RUN, "--steps 0", "steps"),
        (RUN, "--lr nan", "nan"),
        (RUN, "--cells 4d+1d", "4d+1d"),
        (RUN, "--cells 2d+2d --curriculum free", "curriculum"),
        (RUN, "--steps 1 --curriculum free", "empty"),
        (RUN, "--train-fraction 1.5", "1.5"),
        (RUN, "--threads 0", "threads"),
        (RUN, "--seed -1", "seed"),
        pytest.param(RUN, "--device cuda", "no GPU", marks=without_gpu),
        ("smoothrate.theory", "--a -1", "-1"),
        ("smoothrate.theory", "--family cubic", "linear"),
        ("smoothrate.theory", "--risk 0", "risk"),
        ("smoothrate.fit_curve", "missing.csv", "missing.csv"),
        ("grokadd.ask", "missing 1+1", "missing"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(
    command, flags, words, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert call(command, *flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not list(tmp_path.iterdir())


def numeric_flags():
    for command in COMMANDS:
        for field in fields(import_module(command).Flags):
            if re.search(r"\b(int|float)\b", str(field.type)):
                yield command, field.name


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name"), list(numeric_flags()))
def test_every_numeric_flag_refuses_nonsense(command, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    needed = {STUDY: ["tokens"], HELIX: [FIXTURES / "format-1/addition"]}.get(command, [])
    needed += {"gap": ["--piecewise"], "beta": ["--piecewise"]}.get(name, [])
    needed += {"growth": ["--family", "power"]}.get(name, [])
    for value in ("-1", "nan", "inf", "", "9" * 400):
        assert call(command, *needed, f"--{name.replace('_', '-')}={value}") == 2, value
        assert len(capsys.readouterr().err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [[RATE], [RUN], [STUDY, "tokens"]])
def test_foreign_folders_are_left_alone(command, tmp_path, capsys):
    (notes := tmp_path / "report.md").write_text("mine")
    for out in (tmp_path, notes, notes / "inside"):
        assert call(*command, "--out", out) == 2
        assert "--out" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        [RATE, "--sizes", 8, 16, 32, "--estimators", "ridge"],
        [RUN, "--width", 16],
        [STUDY, "grokking"],
    ],
)
def test_dry_run(flags, tmp_path, capsys):
    assert call(*flags, "--dry-run", "--out", tmp_path / "out") == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ('"seed": 0', "jobs:", "estimate:", "GiB"))
    assert not list(tmp_path.iterdir())


def imports_in(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["grokadd", "smoothrate/_runkit"])
def test_only_the_run_kit_is_shared(folder):
    shared = {name.split(".")[1] for name in imports_in(folder) if name.startswith("smoothrate")}
    assert shared == {"_runkit"}
    assert not any(name.startswith("grokadd") for name in imports_in("smoothrate"))


@pytest.mark.parametrize("package", [smoothrate, grokadd])
def test_every_export_loads_and_none_shadows_a_module(package):
    for name in package.__all__:
        assert getattr(package, name).__name__ == name
        assert not (ROOT / package.__name__ / f"{name}.py").exists()
