"""Compiles, with no GPU, whatever the launchers launch. A script: it needs no interpreter."""

import sys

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
from tests.support import kernels as single

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
launches = {}


def record(kernel, *args, grid, warmup, **settings):
    """Specialised as at run time, where alignment is what lets loads be pipelined."""
    options = {name: settings.pop(name) for name in ("num_warps", "num_stages") if name in settings}
    signature = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False))
    for name, arg in zip(kernel.arg_names, args, strict=False):
        if type(arg) is int and arg == 1 and name not in kernel.do_not_specialize:
            settings[name] = 1
    signature |= dict.fromkeys(settings, "constexpr")
    aligned = [
        index
        for index, arg in enumerate(args)
        if torch.is_tensor(arg) or (isinstance(arg, int) and arg % 16 == 0)
    ]
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = ASTSource(kernel, signature, settings, attributes)
    pointers = signature.get("kv") or signature.get("all_steered")
    launches.setdefault(f"{kernel.__name__} {settings | options} {pointers}", (source, options))


def launch_everything():
    dtype = torch.bfloat16
    for deterministic in (False, True):
        kernels = GpuKernels(
            Device(),
            TritonAttention(132, deterministic=deterministic),
            dtype,
            deterministic=deterministic,
        )
        # A tiling depends on the head's size, rounded up to a power of two, and the pool's type.
        shapes = [(7, head_dim, 16, 9, dtype) for head_dim in (16, 32, 64, 128, 256)]
        shapes += [(7, head_dim, 16, 9, torch.float32) for head_dim in (64, 128, 256)]
        shapes += [(7, head_dim, 16, 9, torch.float8_e4m3fn) for head_dim in (64, 128, 256)]
        for rows in (2, 20):
            single.quantized_products(kernels, range(rows))
        for shape in [*shapes, (1, 128, 1, None, dtype)]:
            single.attention(kernels, *shape, dtype, graphs=True)((0, 0, 9))
    for width in (2**power for power in range(6, 15)):
        x, norm = torch.zeros(2, width, dtype=dtype), Norm(torch.zeros(width), 1e-5)
        kernels.silu_mul(kernels.add_rms_norm(*kernels.add_rms_norm(x, None, norm), norm)[0])
    for bias in (None, torch.zeros(2)):
        kernels.linear(x, x, bias)
    kept, table = torch.zeros(1, 2, 16, 64, dtype=torch.float16), torch.zeros(1, 128, dtype=dtype)

    def keep_states(inputs):
        kernels.store_states(kernels.embed(table, inputs), kept, inputs)
        return kernels.previous_states(kept, 128, inputs)

    kernels.compile(keep_states, single.LIMITS)(to_batch([Slice([0], 0, [0], None)]))
    launch_grouped(kernels)
    kernels.compile(None, Limits(2, 2, 2))
    for logit_edits in (None, single.random_logit_edits(2, width)):
        kernels.sample(
            x, Sampling.of([(1, 0, 1, 0, 0, 0, width, 0)] * 2), logit_edits or NO_LOGIT_EDITS
        )


def launch_grouped(kernels):
    x = torch.zeros(2, 256, dtype=torch.bfloat16)
    weights = [x[:1].expand(width, -1) for width in (16, 256)]  # One for each tiling.
    weights += [quantize(weights[1], code) for code in ("int8", "int4", "fp8")]
    groups = kernels.top_groups(x[:, :128], Routing(8, True, range(128)))
    for weight in weights:
        stack = kernels.stack([weight] * 128, 128)
        members = kernels.grouped_linear(kernels.spread(x, groups), stack, groups)
    kernels.combine(kernels.silu_mul(members), groups)
    single.adapted_outputs(kernels, ["a"], outputs_only=False)


def main(capability):
    JITFunction.run = record
    launch_everything()
    for name, (source, options) in launches.items():
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        print(f"sm_{capability} {compiled.metadata.shared:6} bytes shared: {name}", flush=True)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES[capability], name
    # A kernel that is launched anywhere is subscripted with its grid.
    for module in (attention, embedding, grouped, matmul, quantized, rowwise, sampling, states):
        text = open(module.__file__).read()  # noqa: SIM115
        for name, value in vars(module).items():
            if isinstance(value, JITFunction) and f" {name}[" in text:
                assert any(key.startswith(f"{name} ") for key in launches), f"{name} was missed"


if __name__ == "__main__":
    main(int(sys.argv[1]))
