"""The kernels compiled for plainer x86-64 processors than this one."""

import platform
from pathlib import Path

import pytest

from tests.support.nested import assert_passes

# The features that numba may use, by LLVM's name for the processor.
TARGETS = {"x86-64": "", "haswell": "+avx,+avx2,+fma,+f16c"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are x86-64")
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.thorough
def test_kernel_tests_pass_on(name):
    if TARGETS[name] and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has no AVX2")
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": TARGETS[name]}
    tests = [
        Path(__file__).with_name(file)
        for file in ("test_kernels.py", "test_quantized.py", "test_sampling.py")
    ]
    # Each pair of stored types is one more compile. Those left out are widened by the same code as
    # the float16 pool and the bfloat16 and FP8 weights.
    assert_passes("-k", "not dtype1 and not kv_dtype2", *tests, **target)
