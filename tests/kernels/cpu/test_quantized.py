import torch

from splitserve.kernels.reference import ReferenceKernels
from tests.support.kernels import cpu, quantized_products


def test_every_code_matches_the_reference_and_ignores_the_batch():
    whole = quantized_products(cpu(3), range(100))
    expected = quantized_products(ReferenceKernels(), range(100))
    torch.testing.assert_close(whole, expected, atol=5e-4, rtol=0)
    for count in range(1, 9):
        assert torch.equal(quantized_products(cpu(1), range(5, 5 + count)), whole[5 : 5 + count])
