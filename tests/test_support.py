"""The comparison that the other tests rely on can fail."""

import pytest
from support import TWINS, Backend, Pair, label

EAGER = Backend("eager", "cpu")


@pytest.mark.parametrize("steps", [1, 3, 100])
@pytest.mark.parametrize("row", TWINS, ids=label)
def test_a_learning_rate_that_is_one_percent_off_is_caught(row, steps):
    pair = Pair(EAGER, row[0], EAGER.params(1000), **row[1])
    pair.ours.param_groups[0]["lr"] *= 1.01
    pair.step(times=steps)
    with pytest.raises(AssertionError, match="parameter"):
        pair.assert_agree()
