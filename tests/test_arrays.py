import numpy as np
import pytest

import grokadd as ga
import smoothrate as sr

TAKERS = {
    "smoothness": lambda values: sr.Mixed([values[:3]]),
    "errors": lambda values: sr.fit_power_law(np.arange(1, 21), values),
    "data": lambda values: sr.Problem.from_data(np.ones((20, 2)), values),
    "embeddings": lambda values: ga.fit_helix(values[:, None]),
}


@pytest.mark.parametrize("taker", TAKERS)
def test_an_imaginary_part_is_refused_and_not_dropped(taker):
    values = np.arange(1.0, 21.0)
    TAKERS[taker](values)
    with pytest.raises(ValueError, match="not a rectangular array of real numbers"):
        TAKERS[taker](values + 1j)


def test_a_space_keeps_its_own_copy():
    a = np.array([[1.0, 2.0, 3.0]])
    space = sr.Mixed(a)
    a[0, 0] = 0.5
    assert space.a[0, 0] == 1
