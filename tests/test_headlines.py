"""The README's headline figures, measured again. They take minutes, so CI leaves them out."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import grokadd as ga
import smoothrate as sr

pytestmark = pytest.mark.headline

README = " ".join((Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8").split())


def stated(pattern):
    return [float(number) for number in re.search(pattern, README).groups()]


def default_run(module, folder):
    subprocess.run([sys.executable, "-m", module, "--device", "cpu", "--out", folder], check=True)
    return folder


def test_the_default_rate_experiment(tmp_path):
    result = sr.load_result(default_run("smoothrate.rate_experiment", tmp_path))
    curve = result["transformer-trained"]
    exponent, half = stated(r"its exponent is ([\d.]+) ± ([\d.]+)")
    (multiple,) = stated(r"at most ([\d.]+) times the floor at every n")
    # Another processor rounds differently, and training carries that on.
    assert curve.exponent == pytest.approx(exponent, abs=half / 2)
    assert curve.verdict == "consistent"
    assert max(point["risk"] / point["floor"] for point in curve.points) < 1.05 * multiple


def test_the_default_addition_run(tmp_path):
    run = ga.load_run(default_run("grokadd.run", tmp_path))
    (percent,) = stated(r"gets over ([\d.]+)% of 100,000 unseen sums right")
    assert 100 * run.result["test"]["accuracy"] > percent
    assert run.result["helix"]["periodicity"][0]["verdict"] == "circle"
