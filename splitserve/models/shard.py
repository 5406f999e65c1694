"""The part of a model that one rank holds, and how ranks put their parts together."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from splitserve.errors import StartupError
from splitserve.models.spec import ModelSpec

# Kernels like whole tiles, and a quantized matrix can be cut only between words.
_UNITS = 128, 64, 32, 8, 1


class Collectives(Protocol):
    """Each is a `kernels.interface.Exchange`."""

    def all_reduce(self, own: Tensor, total: Tensor) -> None:
        """Among the ranks of a stage."""

    def gather(self, own: Tensor, whole: Tensor) -> None:
        """Columns, from the ranks of a stage to its first. The others' `whole` has none."""

    def send(self, own: Tensor, nothing: Tensor) -> None:
        """To the next stage."""

    def receive(self, nothing: Tensor, theirs: Tensor) -> None: ...


@dataclass(frozen=True)
class Shard:
    """Rank 0 is in the last stage, so that it has the logits beside the scheduler."""

    rank: int = 0
    tp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def index(self) -> int:
        """Within its stage."""
        return self.rank % self.tp

    @property
    def stage(self) -> int:
        return self.pp - 1 - self.rank // self.tp

    @property
    def numerics(self) -> str:
        """What it does to the order of sums. Stages change nothing."""
        return f"tp={self.tp} ep={self.ep}"

    def layers(self, spec: ModelSpec) -> range:
        return _part(spec.layers, self.stage, self.pp)

    def heads(self, spec: ModelSpec) -> range:
        return _part(spec.heads, self.index, self.tp)

    def kv_heads(self, spec: ModelSpec) -> range:
        """Where ranks outnumber them, several have the same one."""
        own = _part(spec.kv_heads, self.index, self.tp)
        return own or range(own.start, own.start + 1)

    def vocabulary(self, spec: ModelSpec) -> range:
        """All but the last have equally many."""
        each = -(-spec.vocabulary // self.tp)
        return range(spec.vocabulary)[self.index * each : (self.index + 1) * each]

    def inner(self, width: int) -> range:
        return _in_units(width, self.index, self.tp)

    def experts(self, count: int) -> range:
        return _part(count, self.index // (self.tp // self.ep), self.ep)

    def expert_inner(self, width: int) -> range:
        """The ranks that have the same experts share out each one's width."""
        return _in_units(width, self.index % (self.tp // self.ep), self.tp // self.ep)

    def check(self, spec: ModelSpec) -> None:
        if spec.heads % self.tp or (spec.kv_heads % self.tp and self.tp % spec.kv_heads):
            raise StartupError(
                f"--tp-size {self.tp} does not fit {spec.heads} attention heads over"
                f" {spec.kv_heads} KV heads: it must divide the first, and divide the second or be"
                " a multiple of it"
            )
        if self.pp > spec.layers:
            raise StartupError(f"--pp-size {self.pp}: the model has only {spec.layers} layers")
        if self.ep > (count := spec.experts.count if spec.experts else 0) and self.ep > 1:
            raise StartupError(f"--ep-size {self.ep}: the model has {count} experts")


def scaled(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def _part(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)


def _in_units(total: int, index: int, count: int) -> range:
    """In the largest unit that leaves the parts even within an eighth."""
    for unit in _UNITS:
        units, rest = divmod(total, unit)
        if unit == 1 or not (rest or (units % count and units < 8 * count)):
            break
    return scaled(_part(units, index, count), unit)
