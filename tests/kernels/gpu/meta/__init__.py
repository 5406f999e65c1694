"""The real `--device cuda` path, run on torch's `meta` device, which has shapes and no data.

`fake_gpu` stands in for the GPU, and notes what a real one would refuse or be slow at. `scenarios`
runs workers on it, in a process of its own, because it patches torch and needs Triton's compiler.
`compiling` compiles the kernels that they launch.
"""
