import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=no_gpu)])
def device(request):
    return request.param


@pytest.fixture
def quick_ending(monkeypatch):
    """A final test on the probes alone and no report, which take most of a tiny run's time."""
    from grokadd.tasks.three_digits import ThreeDigits

    problems = ThreeDigits.problems

    def fewer(task, split, group, seed):
        rows = problems(task, split, group, seed)
        return rows[:200] if split == "test" else rows

    monkeypatch.setattr(ThreeDigits, "problems", fewer)
    monkeypatch.setattr("grokadd.experiments.single_run.write_report", lambda run: None)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("grokadd.experiments.single_run.write_report", lambda run: None)


@pytest.fixture
def no_figures(monkeypatch):
    """A run's figures are built and not rendered, which takes most of a report's time."""
    monkeypatch.setattr("grokadd.reports.run.save_figure", lambda figure, stem: None)
