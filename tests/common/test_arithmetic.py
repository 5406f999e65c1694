"""Ceiling division, against exact fractions."""

import math
from fractions import Fraction

from hypothesis import example, given
from hypothesis import strategies as st

from splitserve.common.arithmetic import ceil_div


@given(st.integers(), st.integers(min_value=1))
@example(0, 16)
@example(16, 16)
@example(17, 16)
@example(2**60 + 1, 2)  # A float would lose the last bit.
def test_ceil_div_rounds_up_exactly(dividend, divisor):
    assert ceil_div(dividend, divisor) == math.ceil(Fraction(dividend, divisor))
