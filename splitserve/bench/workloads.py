"""The built-in workloads. Changing a prompt or a size makes older figures incomparable."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random

from splitserve.bench.load import Arrivals, Clients, Conversation, Json, Load

_THINGS = "pump valve bridge engine ledger harbour orchard furnace turbine cellar tower barge"
_PLACES = "north south east west upper lower old new inner outer"
_EVENTS = "repaired inspected moved painted replaced closed opened measured sold cleaned"
_MONTHS = "January March April June July September October December"
THINGS, PLACES, EVENTS, MONTHS = (words.split() for words in (_THINGS, _PLACES, _EVENTS, _MONTHS))
_FIELDS = {
    "equipment_category": {"enum": THINGS},
    "location_on_site": {"enum": PLACES},
    "maintenance_action": {"enum": EVENTS},
    "month_of_action": {"enum": MONTHS},
    "needs_follow_up_visit": {"type": "boolean"},
}
REPORT: Json = {
    "type": "object",
    "properties": _FIELDS,
    "additionalProperties": False,
    "required": list(_FIELDS),
}


def _prose(rng: Random, sentences: int) -> str:
    """About 14 tokens a sentence."""
    pick = rng.choice
    return " ".join(
        f"The {pick(PLACES)} {pick(THINGS)} was {pick(EVENTS)} in {pick(MONTHS)} "
        f"by crew {rng.randrange(100, 999)}."
        for _ in range(sentences)
    )


def _unrelated(rng: Random, count: int, sentences: int, tokens: int) -> list[Conversation]:
    return [Conversation((_prose(rng, sentences),), tokens) for _ in range(count)]


def _reports(rng: Random, count: int) -> list[Conversation]:
    system = f"Report the last sentence as JSON. Earlier entries: {_prose(rng, 15)}"
    return [Conversation((_prose(rng, 1),), 256, system, REPORT) for _ in range(count)]


def _single(rng: Random) -> list[Clients]:
    return [Clients(1, _unrelated(rng, 3, sentences=2, tokens=128))]


def _batch(rng: Random) -> list[Clients]:
    return [Clients(16, _unrelated(rng, 32, sentences=5, tokens=64))]


def _docqa(rng: Random) -> list[Clients]:
    documents = [_prose(rng, 70) for _ in range(3)] * 16
    rng.shuffle(documents)
    asked = [Conversation((f"Is this true? {_prose(rng, 1)}",), 24, each) for each in documents]
    return [Clients(16, asked)]


def _chat(rng: Random) -> list[Clients]:
    system = _prose(rng, 40)
    turns = [tuple(_prose(rng, 2) for _ in range(4)) for _ in range(8)]
    return [Clients(8, [Conversation(each, 40, system) for each in turns])]


def _extract(rng: Random) -> list[Clients]:
    return [Clients(8, _reports(rng, 32))]


def _mixed(rng: Random) -> list[Clients]:
    readers = _unrelated(rng, 4, sentences=2, tokens=200)
    uploads = _unrelated(rng, 3, sentences=70, tokens=1)
    return [Clients(4, readers), Clients(1, uploads, delay_s=1.5)]


def _copy(rng: Random) -> list[Clients]:
    def edit(passage: str) -> Conversation:
        old = rng.choice([word for word in passage.split() if word in THINGS])
        task = f'Repeat this passage word for word, but change "{old}" to "crane".'
        return Conversation((f"{task}\n\n{passage}",), 150)

    return [Clients(1, [edit(_prose(rng, 11)) for _ in range(3)])]


def _json(rng: Random) -> list[Clients]:
    return [Clients(1, _reports(rng, 8))]


WORKLOADS: dict[str, Callable[[Random], list[Clients]]] = {
    "single": _single,
    "batch": _batch,
    "docqa": _docqa,
    "chat": _chat,
    "extract": _extract,
    "mixed": _mixed,
    "copy": _copy,
    "json": _json,
}


def closed_loop(name: str) -> Load:
    requests = sum(len(each.turns) for each in _conversations(name, Random(0)))
    return Load(name, requests, lambda seed: WORKLOADS[name](Random(seed)))


def poisson(name: str, rate: float, requests: int | None) -> Load:
    """The workload's requests at `rate` a second, with fresh ones if it has too few."""
    count = requests or closed_loop(name).requests
    return Load(name, count, lambda seed: Arrivals(_arrive(name, rate, count, Random(seed))))


def _conversations(name: str, rng: Random) -> list[Conversation]:
    return [each for clients in WORKLOADS[name](rng) for each in clients.conversations]


def _arrive(name: str, rate: float, left: int, rng: Random) -> Iterator[tuple[float, Conversation]]:
    second = 0.0
    while True:
        conversations = _conversations(name, rng)
        rng.shuffle(conversations)
        for each in conversations:
            yield second, replace(each, turns=each.turns[:left])
            left -= len(each.turns)
            if left <= 0:
                return
            # Only a first turn can be scheduled, so longer conversations begin less often.
            second += rng.expovariate(rate / len(each.turns))
