"""Whether a stored fit is one that rounding could give, as on another machine."""

import numpy as np
import pytest

from smoothrate.sweeps.records import is_among

# An MLP's risk at n = 32, with its labels nudged by one part in a million: it has two basins.
FIRST = list(np.log([0.354, 0.357, 0.354, 0.380, 0.343, 0.366, 0.370, 0.341]))
FURTHER = list(np.log([0.359, 0.341, 0.375, 0.485, 0.544, 0.344, 0.383, 0.548, 0.356]))


@pytest.mark.parametrize(
    ("stored", "belongs", "drawn"),
    [(0.39, True, 0), (0.458, True, 4), (0.6, False, 9), (0.25, False, 9)],
)
def test_further_fits_are_made_only_until_one_reaches_the_stored_risk(stored, belongs, drawn):
    further = iter(FURTHER)
    assert is_among(np.log(stored), FIRST, further) == belongs
    assert len(FURTHER) - len(list(further)) == drawn


def test_a_fit_that_rounding_does_not_move_gets_no_further_tries():
    further = iter([1.0])
    assert not is_among(0.5, [0.0, 1e-6, -1e-6], further)
    assert list(further) == [1.0]
