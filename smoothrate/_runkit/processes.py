"""A process that must not compute on after its parent is killed.

The watcher is a process of its own, since a thread cannot run while C code holds the GIL.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache

import psutil


@cache
def exit_with_parent(parent: int | None = None) -> "subprocess.Popen[bytes]":
    """Have this process killed when `parent` ends, which by default is the one that started it."""
    pids = [str(os.getpid()), str(parent or os.getppid())]
    nowhere = subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-P", __file__, *pids],
        stdin=nowhere,
        stdout=nowhere,
        stderr=nowhere,
        start_new_session=True,
    )


def _is_alive(process: psutil.Process) -> bool:
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def _watch(child_id: int, parent_id: int) -> None:
    child = psutil.Process(child_id)
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while _is_alive(child) and _is_alive(parent):
            time.sleep(0.5)
    child.kill()


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _watch(*map(int, sys.argv[1:]))
