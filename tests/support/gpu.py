"""The GPU back end, on whatever this machine has."""

import inspect
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from splitserve.kernels.gpu.attention import TritonAttention
from splitserve.kernels.gpu.backend import GpuKernels
from splitserve.kernels.gpu.device import Cuda, Device
from splitserve.kernels.gpu.flashinfer_attention import FlashInferAttention

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
# The interpreter's bfloat16 products are wrong.
HALVES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def assert_close(ours, expected, dtype):
    torch.testing.assert_close(ours, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def gpu(attention="triton", dtype=torch.float16, deterministic=False):
    device = Cuda(0) if ON_GPU else Device()
    if attention == "triton":
        backend = TritonAttention(device.multiprocessors, deterministic=deterministic)
    else:
        import flashinfer

        backend = FlashInferAttention(flashinfer if ON_GPU else stand_in(flashinfer), device, dtype)
    return GpuKernels(device, backend, dtype, deterministic=deterministic)


def stand_in(flashinfer):
    names = "BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper"
    return SimpleNamespace(**{name: partial(_Wrapper, getattr(flashinfer, name)) for name in names})


def _bind(method, args, kwargs):
    bound = inspect.signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    assert not bound.arguments.get("args")
    return bound.arguments


class _Wrapper:
    """Binds each call to FlashInfer's real signature, then does what its tables ask for."""

    def __init__(self, real, *args, **kwargs):
        self._real, self._made = real, _bind(real.__init__, args, kwargs)
        assert self._made["kv_layout"] == "HND"
        assert not self._made["float_workspace_buffer"].any()

    def plan(self, *args, **kwargs):
        plan = _bind(self._real.plan, args, kwargs)
        if "qo_indptr" in plan:
            assert plan["causal"]
            tables = [plan[f"paged_kv_{name}"] for name in ("indptr", "indices", "last_page_len")]
            tables.append(plan["qo_indptr"])
        else:
            # The public method takes any keyword, and hands them on to this one.
            plan = _bind(self._real._plan_impl, args, kwargs)
            tables = [plan[name] for name in ("indptr", "indices", "last_page_len")]
            assert len(tables[0]) == len(self._made["paged_kv_indptr_buffer"])
            assert len(tables[1]) <= len(self._made["paged_kv_indices_buffer"])
            assert len(tables[2]) == len(self._made["paged_kv_last_page_len_buffer"])
            group = plan["num_qo_heads"] // plan["num_kv_heads"]
            assert self._made["use_tensor_cores"] or group in (1, 2, 3, 4, 6, 8, 16)
            tables.append(torch.arange(len(tables[0]), dtype=torch.int32))
        assert {table.dtype for table in tables} == {torch.int32}
        self._plan, self._tables = plan, [table.tolist() for table in tables]

    def run(self, *args, **kwargs):
        call, plan = _bind(self._real.run, args, kwargs), self._plan
        queries, pools = call["q"], call["paged_kv_cache"]
        dim = plan.get("head_dim") or plan["head_dim_qk"]
        assert queries.shape[1:] == (plan["num_qo_heads"], dim)
        assert pools[0].shape[1:] == (plan["num_kv_heads"], plan["page_size"], dim)
        assert (queries.dtype, pools[0].dtype) == (plan["q_data_type"], plan["kv_data_type"])
        assert pools[0].stride() == pools[1].stride()
        page_starts, pages, last_lengths, row_starts = self._tables
        out = torch.empty_like(queries)
        for index, last in enumerate(last_lengths):
            assert 1 <= last <= plan["page_size"]
            own = pages[page_starts[index] : page_starts[index + 1]]
            length = (len(own) - 1) * plan["page_size"] + last
            keys, values = (p[own].transpose(0, 1).flatten(1, 2)[:, :length].float() for p in pools)
            rows = slice(*row_starts[index : index + 2])
            back = torch.arange(length - (rows.stop - rows.start), length)[:, None] - torch.arange(
                length
            )
            seen = (back >= 0) & (
                back <= (length if plan["window_left"] < 0 else plan["window_left"])
            )
            out[rows] = torch.nn.functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1).float(), keys, values, seen, enable_gqa=True
            ).transpose(0, 1)
        return out
