import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

gc.set_threshold(100_000)  # collections took a sixth of the time that numba needs to compile

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # the GPU's kernels then run in NumPy

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-stand-in", action="store_true", help="GPU tests need a real card")


@pytest.fixture(autouse=True)
def card(request):
    """Without a GPU, the tests that are marked for one get a stand-in."""
    marked = request.node.get_closest_marker
    if not marked("gpu") or torch.cuda.is_available() or request.config.getoption("no_stand_in"):
        yield
        return
    if marked("real_card"):
        pytest.skip("too long for the stand-in card")
    from stand_in import stand_in_card

    with stand_in_card():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def quick_ending(monkeypatch):
    """A final test on the probes alone and no report, which take most of a tiny run's time."""
    from grokadd.tasks.addition import ThreeDigits

    problems = ThreeDigits.problems

    def fewer(task, split, group, seed):
        rows = problems(task, split, group, seed)
        return rows[:200] if split == "test" else rows

    monkeypatch.setattr(ThreeDigits, "problems", fewer)
    monkeypatch.setattr("grokadd.runs.training.write_report", lambda *_: None)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("grokadd.runs.training.write_report", lambda *_: None)


@pytest.fixture
def no_figures(monkeypatch):
    """Figures are built but not rendered, which takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def jobs_in_process(monkeypatch):
    """Commands start no worker, each of which takes seconds to load torch."""

    def here(attempt, jobs, *_):
        return ((job, attempt(None, job)) for job in jobs)

    monkeypatch.setattr("smoothrate._runkit.jobs.on_processes", here)
