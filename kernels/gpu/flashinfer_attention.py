"""FlashInfer's attention, over the same pool and the same page tables."""

from typing import Any

import torch
from torch import Tensor

from splitserve.kernels.gpu.device import Device
from splitserve.kernels.gpu.staging import Staged
from splitserve.kernels.interface import Attention

HEAD_DIMS = 64, 128, 256
_WORKSPACE_BYTES = 256 << 20


class FlashInferAttention:
    """A wrapper is planned for each batch, on the host. There is one for each window and graph."""

    name = "flashinfer"

    def __init__(self, library: Any, device: Device, dtype: torch.dtype) -> None:
        self._library, self._device, self._dtype = library, device, dtype
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device.torch)
        self._wrappers: dict[tuple[int | None, int | None], Any] = {}
        self._layers: dict[int | None, Attention] = {}  # one for each window that has been seen
        self._planned = device.mark()

    def plan(self, inputs: Staged) -> None:
        # A wrapper sends its plan from one pinned buffer, and the last copy may still be queued.
        self._planned.synchronize()
        for layer in self._layers.values():
            self._plan(layer, inputs)

    def attend(self, queries: Tensor, layer: Attention, inputs: Staged) -> Tensor:
        if layer.window not in self._layers:
            self._layers[layer.window] = layer
            self._plan(layer, inputs)
        heads = queries.view(len(queries), layer.heads, -1)
        out: Tensor = self._wrapper(layer, inputs).run(
            heads, (layer.kv[:, :, 0], layer.kv[:, :, 1])
        )
        return out.view_as(queries)

    def _plan(self, layer: Attention, inputs: Staged) -> None:
        host, (_, kv_heads, _, page_size, head_dim) = inputs.host, layer.kv.shape
        tables = host["page_starts"], inputs.pages, host["last_page_lengths"]
        shape = layer.heads, kv_heads, head_dim, page_size
        settings = {
            "window_left": layer.window - 1 if layer.window else -1,
            "q_data_type": self._dtype,
            "kv_data_type": layer.kv.dtype,
        }
        if inputs.decode_only:
            self._wrapper(layer, inputs).plan(*tables, *shape, **settings)
        else:
            rows = host["row_starts"]
            self._wrapper(layer, inputs).plan(rows, *tables, *shape, causal=True, **settings)
        self._planned = self._device.mark()

    def _wrapper(self, layer: Attention, inputs: Staged) -> Any:
        key = layer.window, len(inputs.tokens) if inputs.decode_only else None
        if key not in self._wrappers:
            self._wrappers[key] = self._new_wrapper(layer, inputs)
        return self._wrappers[key]

    def _new_wrapper(self, layer: Attention, inputs: Staged) -> Any:
        # With these settings prefill and decode share one module, which takes a minute to compile.
        # It also takes every group size, and Hopper's own kernels take far longer to compile.
        if not inputs.decode_only:
            return self._library.BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, "HND", backend="fa2"
            )
        most_pages = len(inputs.tokens) * -(-len(layer.rope) // layer.kv.shape[3])
        return self._library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            "HND",
            backend="fa2",
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=torch.empty_like(inputs.page_starts),
            paged_kv_indices_buffer=inputs.pages.new_empty(most_pages),
            paged_kv_last_page_len_buffer=torch.empty_like(inputs.last_page_lengths),
        )
