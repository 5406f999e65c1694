"""Which workers hold which pages."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence


class PrefixIndex:
    """Each worker is one bit. A page's name covers its prefix, so holders only drop out along a
    chain, and a lookup is a few binary searches however many workers there are."""

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}

    def add(self, bit: int, names: Iterable[bytes]) -> None:
        holders = self._holders
        for name in names:
            holders[name] = holders.get(name, 0) | bit

    def remove(self, bit: int, names: Iterable[bytes]) -> None:
        holders = self._holders
        for name in names:
            if others := holders.pop(name, 0) & ~bit:
                holders[name] = others

    def holders(self, name: bytes) -> int:
        return self._holders.get(name, 0)

    def depths(self, bits: int, names: Sequence[bytes]) -> Iterator[tuple[int, int]]:
        """Each depth that some of these workers reach, with their bits. Shallowest first."""
        holders, depth = self._holders, 0
        while bits:

            def lacking(name: bytes, bits: int = bits) -> bool:
                return holders.get(name, 0) & bits != bits

            depth = bisect_left(names, True, depth, key=lacking)
            deeper = bits & holders.get(names[depth], 0) if depth < len(names) else 0
            yield depth, bits & ~deeper
            bits = deeper
