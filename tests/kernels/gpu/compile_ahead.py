"""Compile every launch of the Triton kernels for one GPU architecture, without a GPU.

    python -m tests.kernels.gpu.compile_ahead 90

Launches are recorded instead of run, and then compiled. This is a script because TRITON_INTERPRET
must not be set, and the test process sets it.
"""

import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from splitserve.engine.runner import to_batch
from splitserve.engine.scheduling.sequence import Slice
from splitserve.kernels.gpu import (
    attention,
    embedding,
    grouped,
    matmul,
    quantized,
    rowwise,
    sampling,
    states,
)
from splitserve.kernels.gpu.attention import TritonAttention
from splitserve.kernels.gpu.backend import GpuKernels
from splitserve.kernels.gpu.device import Device
from splitserve.kernels.interface import NO_LOGIT_EDITS, Limits, Norm, Routing, Sampling
from splitserve.models.quantization.quantize import quantize
from tests.support import kernels as kernel_cases

MAX_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}  # by compute capability
H100_MULTIPROCESSORS = 132
DTYPE = torch.bfloat16

launches = {}  # Each variant's source and compiler options, by its description.


def record(kernel, *args, grid, warmup, **kwargs):
    """Stand in for `JITFunction.run`, and record the variant that the launch would compile.

    It is specialized as at run time, where alignment is what lets loads be pipelined.
    """
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    arguments = kernel.signature.bind(*args, **kwargs).arguments
    signature = {}
    constants = {}
    attributes = {}
    for index, param in enumerate(kernel.params):
        value = arguments[param.name]
        is_integer = type(value) is int
        if param.is_constexpr or (is_integer and value == 1 and not param.do_not_specialize):
            signature[param.name] = "constexpr"
            constants[param.name] = value
            continue
        signature[param.name] = mangle_type(value)
        if torch.is_tensor(value) or (is_integer and value % 16 == 0):
            attributes[(index,)] = [["tt.divisibility", 16]]
    # These are the pointers whose types differ between launches with equal constants.
    pointer_type = signature.get("kv_ptr") or signature.get("edited_logits_ptr")
    description = f"{kernel.__name__} {constants | options} {pointer_type}"
    source = ASTSource(kernel, signature, constants, attributes)
    launches.setdefault(description, (source, options))


def launch_everything():
    for deterministic in (False, True):
        backend = TritonAttention(H100_MULTIPROCESSORS, deterministic=deterministic)
        kernels = GpuKernels(Device(), backend, DTYPE, deterministic=deterministic)
        for num_rows in (2, 20):
            kernel_cases.quantized_products(kernels, range(num_rows))
        launch_attention(kernels)

    # The rest uses the deterministic back end, since only it has a product of floats of its own.
    for width in (2**power for power in range(6, 15)):
        x = torch.zeros(2, width, dtype=DTYPE)
        norm = Norm(torch.zeros(width), eps=1e-5)
        normed, residual = kernels.add_rms_norm(x, None, norm)
        normed, _ = kernels.add_rms_norm(normed, residual, norm)
        kernels.silu_mul(normed)
    for bias in (None, torch.zeros(2)):
        kernels.linear(x, x, bias)
    launch_states(kernels)
    launch_grouped(kernels)
    launch_sampling(kernels, logits=x)


def launch_attention(kernels):
    """Launch each tiling. It depends on the head's padded size, and on the pool's type."""

    def launch(head_dim, kv_dtype, group=7, page_size=16, window=9):
        shape = (group, head_dim, page_size, window, kv_dtype, DTYPE)
        kernel_cases.attention(kernels, *shape, graphs=True)((0, 0, 9))

    for head_dim in (16, 32, 64, 128, 256):
        launch(head_dim, DTYPE)
    for kv_dtype in (torch.float32, torch.float8_e4m3fn):
        for head_dim in (64, 128, 256):
            launch(head_dim, kv_dtype)
    launch(128, DTYPE, group=1, page_size=1, window=None)


def launch_states(kernels):
    pool = torch.zeros(1, 2, 16, 64, dtype=torch.float16)
    table = torch.zeros(1, 128, dtype=DTYPE)

    def forward(inputs):
        kernels.store_states(kernels.embed(table, inputs), pool, inputs)
        return kernels.previous_states(pool, 128, inputs)

    program = kernels.compile(forward, kernel_cases.LIMITS)
    program(to_batch([Slice([0], start=0, page_table=[0], sampling_params=None)]))


def launch_grouped(kernels):
    x = torch.zeros(2, 256, dtype=DTYPE)
    weights = [x[:1].expand(width, -1) for width in (16, 256)]  # one for each tiling
    weights += [quantize(weights[1], quant_format) for quant_format in ("int8", "int4", "fp8")]
    groups = kernels.top_groups(
        x[:, :128], Routing(top_k=8, normalize=True, local_experts=range(128))
    )
    for weight in weights:
        stack = kernels.stack([weight] * 128, 128)
        members = kernels.grouped_linear(kernels.spread(x, groups), stack, groups)
    kernels.combine(kernels.silu_mul(members), groups)
    kernel_cases.adapted_outputs(kernels, ["a"], outputs_only=False)


def launch_sampling(kernels, logits):
    num_rows, vocab_size = logits.shape
    kernels.compile(None, Limits(max_rows=num_rows, max_sequences=num_rows, context_length=2))
    row_settings = Sampling(
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        noise_keys=0,
        first_ids=0,
        end_ids=vocab_size,
        top_logprobs=0,
    )
    for logit_edits in (NO_LOGIT_EDITS, kernel_cases.random_logit_edits(num_rows, vocab_size)):
        kernels.sample(logits, Sampling.from_rows([row_settings] * num_rows), logit_edits)


def assert_no_kernel_was_missed():
    for module in (attention, embedding, grouped, matmul, quantized, rowwise, sampling, states):
        text = Path(module.__file__).read_text()
        for name, value in vars(module).items():
            # A kernel that is launched anywhere is subscripted with its grid.
            if isinstance(value, JITFunction) and f" {name}[" in text:
                assert any(key.startswith(f"{name} ") for key in launches), f"{name} was missed"


def main(capability):
    JITFunction.run = record
    launch_everything()
    target = GPUTarget("cuda", capability, warp_size=32)
    for description, (source, options) in launches.items():
        compiled = triton.compile(source, target, options)
        shared_bytes = compiled.metadata.shared
        print(f"sm_{capability} {shared_bytes:6} bytes shared: {description}", flush=True)
        assert compiled.asm["cubin"]
        assert shared_bytes <= MAX_SHARED_BYTES[capability], description
    assert_no_kernel_was_missed()


if __name__ == "__main__":
    main(int(sys.argv[1]))
