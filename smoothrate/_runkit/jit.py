"""How every numba kernel is compiled.

Kernels release the GIL and run on `threads.ThreadTeam`, not on numba's own threading layer, whose
OpenMP runtime kills forked children and resets torch's thread count. numba's cache does not see
an edit to a callee in another file: delete the `*.nbi` files after changing `simd.py`.
"""

from collections.abc import Callable
from typing import Any

import numba

# Everything in fast-math except the assumption that NaN never occurs: divergence must show.
_FAST_MATH = {"nsz", "arcp", "contract", "reassoc"}
_OPTIONS = {"nogil": True, "fastmath": _FAST_MATH, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and keep the result on disk if any cache folder is writable."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper of kernels, merged into its caller so that the caller's loop can vectorise."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)
