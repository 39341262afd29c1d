"""What several test files share: plain formulas, and real processes."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"


def psi(r, x):
    if r == 0:
        return np.ones_like(x)
    return np.sqrt(2) * (np.sin if r > 0 else np.cos)(2 * np.pi * abs(r) * x)


def design_matrix(frequencies, x):
    """(points, terms) by the definition, for frequencies (terms, channels, window)."""
    window = frequencies.shape[2]
    outputs = x.shape[1] - window + 1
    matrix = np.ones((len(x), outputs, len(frequencies)))
    for term, channel, place in zip(*np.nonzero(frequencies), strict=True):
        r = int(frequencies[term, channel, place])
        matrix[:, :, term] *= psi(r, x[:, place : place + outputs, channel])
    return matrix.reshape(-1, len(frequencies))


def start(module, *flags, env=None, **options):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, flags)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": paths} | (env or {}),
        **options,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(module, *flags, **options):
    done = finish(start(module, *flags, **options))
    assert done.returncode == 0, done.stderr
    return done


def call(module, *flags):
    """A command's exit code, from this process: it saves the seconds that torch takes to load."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch.object(sys, "argv", [module, *map(str, flags)]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*found in sys.modules")
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        return stop.code
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 0


def wait_until(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert process is None or process.poll() is None, finish(process).stderr
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def strict_json(path):
    def refuse(word):
        raise AssertionError(f"{path} holds {word}")

    return json.loads(Path(path).read_text(), parse_constant=refuse)


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        flags += ["--" + name.replace("_", "-"), *(value if isinstance(value, list) else [value])]
    return flags
