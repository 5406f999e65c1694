"""A released model with released flags keeps its fingerprint and the bits of its pages.

Stored pages are filed under their fingerprint. If it changes, they are never found again. If
their bits change while it does not, old and new pages are mixed in one answer.
"""

import json

import pytest

from tests.release.pins.cases import CASES
from tests.release.pins.in_process import needs_avx2, needs_fma, store_in_process
from tests.release.pins.store import RECORDED, read_store, store_with_server
from tests.support.nested import assert_passes

pytestmark = [needs_fma, needs_avx2]

PINS = json.loads(RECORDED.read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_worker_stores_what_the_release_did(name, tmp_path):
    case = CASES[name]
    store = store_in_process if case.tp_size == 1 else store_with_server
    store(case, tmp_path)

    ranks = read_store(tmp_path / "pages")
    assert len(ranks) == case.tp_size
    for rank, pinned in zip(ranks, PINS[name], strict=True):
        assert rank["fingerprint"] == pinned["fingerprint"]
        assert rank["pages"] == pinned["pages"]


@pytest.mark.thorough
@pytest.mark.timeout(600)  # The kernels are compiled anew.
def test_the_pins_hold_with_avx2_alone():
    assert_passes(
        f"{__file__}::test_a_worker_stores_what_the_release_did",
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c",
        ATEN_CPU_CAPABILITY="avx2",
    )
