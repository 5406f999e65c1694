"""Compiles recorded launches for a GPU architecture, and reads what each takes of the GPU."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def compile_all(launches, capability):
    """Return a description, the shared memory and the spilled bytes of each launch's kernel."""
    target = GPUTarget("cuda", capability, warp_size=32)
    return [_compile(kernel, args, kwargs, target) for kernel, args, kwargs in launches]


def _compile(kernel, args, kwargs, target):
    """Specialize and compile as a real launch does. Alignment is what lets loads be pipelined."""
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(
        backend, kwargs, *binder(*args, **kwargs)
    )
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target, vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    settings = {name: value for name, value in kwargs.items() if name[0].isupper()}
    pointer_types = sorted({kind for kind in signature.values() if kind.startswith("*")})
    return {
        "launch": f"{kernel.__name__} {settings} {pointer_types}",
        "shared_bytes": compiled.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
    }
