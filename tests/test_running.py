"""Workers, locks and clusters that misbehave."""

import os
import signal
import socket
import time
from pathlib import Path

import filelock
import psutil
import pytest
import torch
from support import call, finish, is_gone, start, wait_until

import smoothrate as sr
from smoothrate._runkit import folder as folders
from smoothrate._runkit import resumable, workers
from smoothrate._runkit.dry_run import Prober
from smoothrate._runkit.jobs import Resources, run_jobs
from smoothrate._runkit.presentation import new_figure, save_figure

RATE = "smoothrate.rate_experiment"


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_fit_that_never_returns_is_named_stopped_and_tried_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("smoothrate.sweeps.sweep.PATIENCE", 0.5)
    monkeypatch.setenv("TOY_STUCK_AT", "8")
    settings = {"sizes": [8, 16, 32], "repeats": 1, "workers": 1, "device": "cpu", "out": tmp_path}
    arguments = sr.Mixed([[1]]), ["toy_estimators:Stuck"]
    (curve,) = sr.measure_rate(*arguments, fit_timeout=5, **settings).values()
    assert [(failure["n"], failure["reason"]) for failure in curve.failures] == [
        (8, "it timed out after 5 s")
    ]
    assert "Stuck at n = 8, repeat 0 has run for over" in caplog.text
    monkeypatch.delenv("TOY_STUCK_AT")
    (curve,) = sr.measure_rate(*arguments, **settings).values()
    assert curve.failures == []
    assert "reusing 2 of 3" in caplog.text


def test_a_process_that_is_stuck_in_c_ends_with_its_killed_parent(tmp_path):
    (tmp_path / "child.py").write_text(
        "import pathlib\n"
        "from smoothrate._runkit.processes import exit_with_parent\n"
        "exit_with_parent()\n"
        "pathlib.Path('ready').touch()\n"
        "sum(range(10**11))  # holds the GIL\n"
    )
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])\n"
    )
    parent = start("parent", cwd=tmp_path)
    wait_until((tmp_path / "ready").exists, parent)
    family = psutil.Process(parent.pid).children(recursive=True)
    parent.kill()
    finish(parent)
    wait_until(lambda: all(map(is_gone, family)))


def test_a_second_ctrl_c_leaves_no_worker_running(monkeypatch):
    monkeypatch.setattr(workers, "_load_libraries", id)
    outcomes = workers.on_processes(lambda *_: os.getpid(), [1, 2], 2, 1, None)
    processes = [psutil.Process(next(outcomes)[1]) for _ in range(2)]
    stop, presses = workers._Worker.stop, [signal.SIGINT]

    def stop_under_ctrl_c(worker):
        if presses:
            signal.raise_signal(presses.pop())
        stop(worker)

    monkeypatch.setattr(workers._Worker, "stop", stop_under_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        outcomes.throw(KeyboardInterrupt)
    assert not presses
    assert all(map(is_gone, processes))


def test_a_lock_names_its_file_and_its_owner(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_PATIENCE", 0.01)
    own = f"process {os.getpid()} on {socket.gethostname()}"
    with folders.claim(tmp_path), pytest.raises(sr.InputError, match=own), folders.claim(tmp_path):
        pass
    monkeypatch.setattr(folders, "FileLock", filelock.SoftFileLock)  # as without flock
    (tmp_path / ".lock").write_text("4321\nnode-7\n")
    with pytest.raises(sr.InputError, match=r"4321 on node-7.*\.lock"), folders.claim(tmp_path):
        pass


def test_a_cluster_without_the_package_or_a_lost_one_gets_one_line(tmp_path, monkeypatch, capsys):
    from distributed import Client, LocalCluster

    local = {"processes": False, "dashboard_address": None, "protocol": "tcp", "host": "127.0.0.1"}
    with LocalCluster(n_workers=0, **local) as cluster:
        flags = ["--scheduler", cluster.scheduler_address, "--out", tmp_path / "out"]
        flags += ["--sizes", 8, 16, 32, "--repeats", 1, "--estimators", "ridge"]
        with monkeypatch.context() as patch:
            patch.setattr(Client, "run_on_scheduler", lambda *_: False)
            assert call(RATE, *flags) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert "not installed on the scheduler" in line
        assert not list(tmp_path.iterdir())
        submit = Client.submit

        def submit_and_lose(client, *arguments, **options):
            future = submit(client, *arguments, **options)
            future.cancel()  # what the client does with its futures when the scheduler is gone
            return future

        monkeypatch.setattr(Client, "submit", submit_and_lose)
        assert call(RATE, *flags) == 1
    errors = capsys.readouterr().err
    assert "is gone" in errors.splitlines()[-1]
    assert "Traceback" not in errors


def test_running_out_of_gpu_memory_is_a_failure_that_a_rerun_tries_again():
    def exhaust(job, device):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    ((_, failure),) = run_jobs(exhaust, [1], Resources(device="cpu", in_process=True))
    assert failure.retry
    assert "--device cpu" in failure.reason


def test_beside_a_gpu_the_estimators_that_prefer_the_cpu_stay_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    jobs = [resumable.Job(name="", work=str, store=print, prefers_cpu=p) for p in (False, True)]
    for asked, expected in (("auto", [("cpu", [True]), ("auto", [False])]), ("cuda", None)):
        groups = resumable._by_device(jobs, Resources(device=asked))
        found = [(place.device, [job.prefers_cpu for job in group]) for group, place in groups]
        assert found == (expected or [("cuda", [False, True])])


def test_a_dry_run_times_a_few_sizes_and_fills_in_the_rest(monkeypatch):
    clock, done = [0.0], []

    def job(n):
        def work(device):
            clock[0] += n**0.8 / 100 + (0 if done else 7)  # the first one also compiles
            done.append(n)

        return work

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    prober, sizes = Prober(Resources(device="cpu", in_process=True)), [2**k for k in range(4, 15)]
    seconds, trouble = prober.seconds({n: job(n) for n in sizes}, warm_up="kind")
    assert seconds == pytest.approx({n: n**0.8 / 100 for n in sizes})
    assert (prober.overhead, trouble) == (pytest.approx(7), None)
    assert done == [16, 16, 64, 256, 1024]


def test_missing_glyphs_get_one_note(tmp_path, caplog, recwarn):
    figure = new_figure(1, 1)
    figure.suptitle("線形と森", family="DejaVu Sans")
    save_figure(figure, Path(tmp_path, "figure"))
    assert (len(caplog.records), len(recwarn)) == (1, 0)
    assert "font" in caplog.text
