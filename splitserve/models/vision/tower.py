"""The one vision tower behind every family, which encodes a tile a slice at a time.

A layer needs the keys of all patches. So the forward pass is cut into *stages*, each of which ends
one layer and begins the next. Within a stage the rows are independent, and a *slice* is any run of
them. Between slices, the hidden states and the queries lie in tables, and the keys and values in
two pools that the layers take turns at. No bit depends on where the slices are cut.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.batch import NO_ADAPTER, NO_ENTRIES, Batch, Limits
from splitserve.kernels.interface import Forward, Inputs, Program, Rows
from splitserve.kernels.operands import PoolShape
from splitserve.kernels.samples import NO_SAMPLES
from splitserve.models.loading.loader import Loader
from splitserve.models.vision.connector import Connector
from splitserve.models.vision.layer import VisionLayer
from splitserve.models.vision.modules import Module, Modules
from splitserve.models.vision.patches import Patcher
from splitserve.models.vision.spec import VisionSpec
from splitserve.request import ImageSpan, Tile

_MIN_SLICE_ROWS = 16  # Fewer would take as long, since the weights must be read.


class _Stage(NamedTuple):
    """A pass over all the patches of a tile, or over all its tokens."""

    forward: Forward
    parameters: int  # the multiply-adds of each row, apart from attention
    attends: bool = False
    connector: Connector | None = None  # With this, its rows are tokens.
    output_columns: slice = slice(0)  # where a connector's results go


class _Pass(NamedTuple):
    """What is left to do of one stage for one tile."""

    run: Callable[[range], None]
    rows: range
    work_per_row: int


class Encoding:
    """A tile on its way through the tower. Its work is counted in multiply-adds."""

    def __init__(self, span: ImageSpan, passes: list[_Pass], output: Tensor, max_rows: int) -> None:
        self.span = span
        self.output = output  # float32 [token, column]
        self._passes = deque(passes)
        self._max_rows = max_rows

    @property
    def is_done(self) -> bool:
        return not self._passes

    def advance(self, max_work: float) -> int:
        """Start slices worth about `max_work`, and at least one. Return their work."""
        work = 0
        while self._passes:
            run, rows, work_per_row = self._passes[0]
            num_rows = int(min((max_work - work) / work_per_row, self._max_rows))
            if work and num_rows < min(_MIN_SLICE_ROWS, len(rows)):
                break
            taken = rows[: max(num_rows, min(_MIN_SLICE_ROWS, self._max_rows))]
            run(taken)
            work += len(taken) * work_per_row
            self._passes[0] = _Pass(run, rows[len(taken) :], work_per_row)
            if taken == rows:
                self._passes.popleft()
        return work


class VisionTower:
    """A tower's weights, and the memory for one tile at a time."""

    def __init__(
        self,
        loader: Loader,
        spec: VisionSpec,
        *,
        max_slice_rows: int,
        page_size: int,
        kv_dtype: torch.dtype,
    ) -> None:
        """Load the weights, or raise `StartupError`."""
        kernels = loader.kernels
        modules = Modules(loader, spec.eps)
        self.spec = spec
        self.max_tokens = min(spec.max_tile_tokens, loader.context)
        self._kernels = kernels
        self._max_slice_rows = max_slice_rows
        self._patcher = Patcher(modules, spec)

        max_patches = self.max_tokens * spec.patches_per_token
        query_width = spec.layer.num_heads * spec.layer.head_dim
        self._hidden = kernels.table(max_patches, spec.hidden_size)
        self._rope = kernels.table(max_patches, self._patcher.rope_width)
        # The pixels before the first stage and the averages after the last need no table apart.
        widths = self._patcher.num_inputs, query_width, spec.hidden_size
        spare = kernels.table(max_patches, max(widths))
        self._pixels, self._queries, self._averages = (spare[:, :width] for width in widths)
        self._pages = np.arange(ceil_div(max_patches, page_size), dtype=np.int32)
        self._page_size = page_size

        self._stages = self._load_stages(modules, kv_dtype)
        loader.weights.check_all_read(spec.unused, of_tower=True)
        limits = Limits(max_rows=max_slice_rows, max_sequences=1, context_length=max_patches)
        self._programs = kernels.compile_stages([stage.forward for stage in self._stages], limits)

    def takes(self, span: ImageSpan) -> bool:
        """Return whether it can encode a tile of this shape."""
        return 0 < span.num_tokens <= self.max_tokens and self._patcher.takes(span)

    def work_of(self, span: ImageSpan) -> int:
        """Return the multiply-adds that a tile takes in the layers, which is nearly all."""
        return self.spec.layer_work(span.num_tokens)

    def begin(self, span: ImageSpan, tile: Tile) -> Encoding:
        """Return the encoding of a tile. Any earlier one must not be advanced again."""
        output = torch.empty(span.num_tokens, self.spec.output_width, device=self._hidden.device)
        passes = [
            _Pass(
                run=partial(self._run, stage, program, span, tile, output),
                rows=self._rows(stage, span),
                work_per_row=self._work(stage, span),
            )
            for stage, program in zip(self._stages, self._programs, strict=True)
        ]
        return Encoding(span, passes, output, self._max_slice_rows)

    def wait(self) -> None:
        """Wait for the slices that have been started. No step of the decoder may be in flight."""
        self._kernels.fence(NO_SAMPLES).wait()

    def warm_up(self) -> None:
        """Encode one token's worth of black, which compiles the kernels."""
        pixels = bytearray(3 * self.spec.token_pixels**2)
        span = ImageSpan(key=b"", start=0, height=1, width=1)
        self.begin(span, Tile(pixels, scales=[1.0] * 3, offsets=[0.0] * 3)).advance(np.inf)
        self.wait()

    def _load_stages(self, modules: Modules, kv_dtype: torch.dtype) -> list[_Stage]:
        spec = self.spec
        kv_shape = spec.layer.num_kv_heads, 2, self._page_size, spec.layer.head_dim
        pool_shape = PoolShape(len(self._pages), self._page_size, 2 * kv_shape[0] * kv_shape[3])
        pools = [self._kernels.pool(pool_shape, kv_dtype).view(-1, *kv_shape) for _ in range(2)]
        layers = [
            VisionLayer(modules, spec, index, kv=pools[index % 2], rope=self._rope)
            for index in range(spec.num_layers)
        ]
        num_heads = spec.layer.num_heads + 2 * spec.layer.num_kv_heads
        qkv_parameters = spec.hidden_size * num_heads * spec.layer.head_dim
        patch_parameters = spec.hidden_size * self._patcher.num_inputs
        stages = [_Stage(partial(self._embed, layers[0]), patch_parameters + qkv_parameters)]
        for index, (layer, following) in enumerate(zip(layers, [*layers[1:], None], strict=True)):
            parameters = spec.layer_parameters - (0 if following else qkv_parameters)
            stages.append(_Stage(partial(self._attend, layer, following), parameters, attends=True))
            stages += [
                self._connect(Connector(modules, spec, connector), place)
                for place, (tapped, connector) in enumerate(spec.deepstack, start=1)
                if tapped == index
            ]
        if final_norm := modules.norm(spec.final_norm, spec.hidden_size):
            stages.append(_Stage(partial(self._normalize, final_norm), spec.hidden_size))
        return [*stages, self._connect(Connector(modules, spec, spec.connector), place=0)]

    # The stages' forward passes.

    def _embed(self, first: VisionLayer, inputs: Inputs) -> Rows:
        load = partial(self._kernels.load_rows, inputs=inputs)
        x = self._patcher.project(load(self._pixels))
        return self._keep(self._kernels.scale_add(x, 1.0, load(self._hidden)), first, inputs)

    def _attend(self, layer: VisionLayer, following: VisionLayer | None, inputs: Inputs) -> Rows:
        load = partial(self._kernels.load_rows, inputs=inputs)
        x = layer.finish(load(self._hidden), load(self._queries), inputs)
        return self._keep(x, following, inputs)

    def _normalize(self, norm: Module, inputs: Inputs) -> Rows:
        return self._keep(norm(self._kernels.load_rows(self._hidden, inputs)), None, inputs)

    def _keep(self, x: Rows, following: VisionLayer | None, inputs: Inputs) -> Rows:
        """Store hidden states, and all that the next layer's attention needs of them."""
        self._kernels.store_rows(x, self._hidden, inputs)
        if following:
            self._kernels.store_rows(following.store(x, inputs), self._queries, inputs)
        return x

    def _connect(self, connector: Connector, place: int) -> _Stage:
        """Return the stage of the connector whose results come at this place in the output."""
        spec = connector.spec
        table = self._averages if spec.pools else self._hidden.view(self.max_tokens, -1)
        width = spec.linears[-1].out_features
        return _Stage(
            forward=lambda inputs: connector.project(self._kernels.load_rows(table, inputs)),
            parameters=self.spec.connector_parameters(spec),
            connector=connector,
            output_columns=slice(place * width, (place + 1) * width),
        )

    # Running them.

    def _rows(self, stage: _Stage, span: ImageSpan) -> range:
        return range(span.num_tokens * (1 if stage.connector else self.spec.patches_per_token))

    def _work(self, stage: _Stage, span: ImageSpan) -> int:
        num_keys = len(self._rows(stage, span)) if stage.attends else 0
        return stage.parameters + 2 * num_keys * self._queries.shape[1]

    def _run(
        self,
        stage: _Stage,
        program: Program,
        span: ImageSpan,
        tile: Tile,
        output: Tensor,
        rows: range,
    ) -> None:
        """Start one slice."""
        part = slice(rows.start, rows.stop)
        if stage is self._stages[0]:
            tables = self._pixels, self._hidden, self._rope
            for table, values in zip(tables, self._patcher.inputs(span, tile, rows), strict=True):
                table[part].copy_(self._kernels.pin(values), non_blocking=True)
        if stage.connector and stage.connector.spec.pools:
            by_token = self._hidden.view(self.max_tokens, -1, self.spec.hidden_size)
            self._averages[part] = stage.connector.pool(by_token[part])
        result = program(self._batch(rows, num_keys=len(self._rows(stage, span))))
        if stage.connector:
            output[part, stage.output_columns] = result

    def _batch(self, rows: range, num_keys: int) -> Batch:
        """Return a slice as one sequence, each of whose rows sees every key."""
        positions = np.arange(rows.start, rows.stop, dtype=np.int32)
        num_pages = ceil_div(num_keys, self._page_size)
        return Batch(
            tokens=np.zeros_like(positions),
            positions=positions,
            sequences=np.zeros_like(positions),
            row_starts=np.array([0, len(rows)], np.int32),
            page_starts=np.array([0, num_pages], np.int32),
            pages=self._pages[:num_pages],
            output_rows=NO_ENTRIES,
            carried_rows=NO_ENTRIES,
            carried_from=NO_ENTRIES,
            adapters=np.full_like(positions, NO_ADAPTER),
            table_rows=positions,
            last_keys=np.full_like(positions, num_keys - 1),
        )
