"""The library beside its caller: in a notebook's thread, in a read-only install."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
import torch
from support import FIXTURES, ROOT, run
from threadpoolctl import threadpool_info

import grokadd as ga
import smoothrate as sr


def callers_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),  # noqa: NPY002
        torch.get_rng_state().numpy().tobytes(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        matplotlib.get_backend(auto_select=False),
        np.geterr(),
    )


def use_the_library():
    space = sr.Mixed.from_offsets([1, 2])
    sr.construct_network(sr.sample_target(space, 4), 0.01)(np.zeros((1, 3, 1)))
    options = {"sizes": [8, 16, 32], "repeats": 1, "workers": 1}
    brief = {"transformer": sr.estimator("transformer", score_steps=1)}
    result = sr.measure_rate(sr.Piecewise(space), brief, **options)
    stored = ga.load_run(FIXTURES / "format-1/addition")
    stored.patch_helix([10])
    return result["transformer"].failures, ga.fit_helix(stored.embeddings()).r2 > 0


@pytest.mark.slow
def test_the_callers_state_is_kept_and_the_main_thread_is_not_needed():
    before, pools = callers_state(), threadpool_info()
    assert use_the_library() == ([], True)
    assert callers_state() == before
    assert [pool for pool in threadpool_info() if pool in pools] == pools
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(use_the_library).result() == ([], True)


@pytest.mark.slow
def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    """A file in each cache folder's place stops even root from writing there."""
    skipped = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "smoothrate", tmp_path / "smoothrate", ignore=skipped)
    for marker in list(package.rglob("__init__.py")):
        (marker.parent / "__pycache__").touch()
    (tmp_path / "script.py").write_text(
        "import smoothrate as sr\n"
        "print(sr.__file__, sr.sample_data(sr.sample_target(sr.Mixed([[1]]), 3), 2)[1].shape)\n"
    )
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull)
    printed = run("script", cwd=tmp_path, env=nowhere).stdout
    assert printed == f"{package / '__init__.py'} (2, 1)\n"
