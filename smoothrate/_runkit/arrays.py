"""Arrays that a user passes in. Apart from `checks`, so that `--help` does not load NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.checks import InputError

Floats = NDArray[np.float64]


def real_array(name: str, values: Any) -> NDArray[np.float64]:
    try:
        if np.iscomplexobj(values):  # NumPy would drop the imaginary part
            raise TypeError
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's
        raise InputError(f"{name} is not a rectangular array of real numbers; give one") from None


def finite_array(name: str, values: Any, *, may_be_missing: bool = False) -> NDArray[np.float64]:
    """A missing value is NaN, or is masked."""
    if getattr(getattr(values, "dtype", None), "kind", None) in ("S", "U"):
        raise InputError(f"{name} holds text; give numbers")
    array = real_array(name, values)
    if np.ma.is_masked(values):
        array = np.where(values.mask, np.nan, array)
    if may_be_missing and np.isinf(array).any():
        raise InputError(f"{name} holds infinity; give finite numbers")
    if not may_be_missing and not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity; give finite numbers")
    return array
