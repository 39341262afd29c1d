"""Arrays that a user passes in. Apart from `checks`, so that `--help` does not load NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.checks import InputError


def real_array(name: str, values: Any) -> NDArray[np.float64]:
    try:
        if np.iscomplexobj(values):  # NumPy would drop the imaginary part
            raise TypeError
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} is not a rectangular array of real numbers; give one") from None
