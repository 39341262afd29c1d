"""Working memory for the kernels."""

import threading

import numpy as np

from grokadd.models.fused.kernels import Array32

_CACHE_LINE = 16  # floats


class Scratch:
    """Memory that a thread reuses from pass to pass; fresh pages cost more than the kernels do."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.float32)
        self._used = 0

    def reset(self) -> None:
        if self._used > len(self._memory):
            memory = np.empty(2 * self._used, np.float32)
            self._memory = memory[-(memory.ctypes.data // 4) % _CACHE_LINE :]
        self._used = 0

    def take(self, rows: int, columns: int) -> Array32:
        start, size = self._used, rows * columns
        self._used += size + -size % _CACHE_LINE
        if self._used > len(self._memory):
            return np.empty((rows, columns), np.float32)
        return np.ndarray((rows, columns), np.float32, self._memory, 4 * start)


class ThreadScratch(threading.local):
    def __init__(self) -> None:
        self.own = Scratch()
