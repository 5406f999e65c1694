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
    """Make up sentences of about 14 tokens each."""
    pick = rng.choice
    return " ".join(
        f"The {pick(PLACES)} {pick(THINGS)} was {pick(EVENTS)} in {pick(MONTHS)} "
        f"by crew {rng.randrange(100, 999)}."
        for _ in range(sentences)
    )


def _unrelated(rng: Random, count: int, sentences: int, max_tokens: int) -> list[Conversation]:
    """Make prompts that have no prefix in common."""
    return [
        Conversation(turns=(_prose(rng, sentences),), max_tokens=max_tokens) for _ in range(count)
    ]


def _reports(rng: Random, count: int) -> list[Conversation]:
    """Make requests for JSON under a schema, which share a system prompt."""
    system = f"Report the last sentence as JSON. Earlier entries: {_prose(rng, 15)}"
    return [
        Conversation(turns=(_prose(rng, 1),), max_tokens=256, system=system, schema=REPORT)
        for _ in range(count)
    ]


def _single(rng: Random) -> list[Clients]:
    return [Clients(1, _unrelated(rng, 3, sentences=2, max_tokens=128))]


def _batch(rng: Random) -> list[Clients]:
    return [Clients(16, _unrelated(rng, 32, sentences=5, max_tokens=64))]


def _docqa(rng: Random) -> list[Clients]:
    documents = [_prose(rng, 70) for _ in range(3)] * 16
    rng.shuffle(documents)
    questions = [
        Conversation(turns=(f"Is this true? {_prose(rng, 1)}",), max_tokens=24, system=document)
        for document in documents
    ]
    return [Clients(16, questions)]


def _chat(rng: Random) -> list[Clients]:
    system = _prose(rng, 40)
    dialogues = [tuple(_prose(rng, 2) for _ in range(4)) for _ in range(8)]
    conversations = [Conversation(turns=turns, max_tokens=40, system=system) for turns in dialogues]
    return [Clients(8, conversations)]


def _extract(rng: Random) -> list[Clients]:
    return [Clients(8, _reports(rng, 32))]


def _mixed(rng: Random) -> list[Clients]:
    readers = _unrelated(rng, 4, sentences=2, max_tokens=200)
    uploads = _unrelated(rng, 3, sentences=70, max_tokens=1)
    return [Clients(4, readers), Clients(1, uploads, delay_s=1.5)]


def _copy(rng: Random) -> list[Clients]:
    def edit(passage: str) -> Conversation:
        old = rng.choice([word for word in passage.split() if word in THINGS])
        task = f'Repeat this passage word for word, but change "{old}" to "crane".'
        return Conversation(turns=(f"{task}\n\n{passage}",), max_tokens=150)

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
    """Return a workload in which each client sends a request when its last one ends."""
    num_requests = sum(len(conversation.turns) for conversation in _conversations(name, Random(0)))
    return Load(name, num_requests, lambda seed: WORKLOADS[name](Random(seed)))


def poisson(name: str, rate: float, requests: int | None) -> Load:
    """Return a workload whose requests arrive at random, `rate` a second on average.

    If `requests` is more than the workload has, further sets of prompts are made.
    """
    num_requests = requests or closed_loop(name).num_requests

    def make(seed: str) -> Arrivals:
        return Arrivals(_arrivals(name, Random(seed), rate=rate, num_requests=num_requests))

    return Load(name, num_requests, make)


def _conversations(name: str, rng: Random) -> list[Conversation]:
    groups = WORKLOADS[name](rng)
    return [conversation for clients in groups for conversation in clients.conversations]


def _arrivals(
    name: str, rng: Random, *, rate: float, num_requests: int
) -> Iterator[tuple[float, Conversation]]:
    """Yield pairs of a start time and a conversation, with `num_requests` turns in all."""
    second = 0.0
    remaining = num_requests
    while True:
        conversations = _conversations(name, rng)
        rng.shuffle(conversations)
        for conversation in conversations:
            yield second, replace(conversation, turns=conversation.turns[:remaining])
            remaining -= len(conversation.turns)
            if remaining <= 0:
                return
            # Only a first turn can be scheduled, so longer conversations begin less often.
            second += rng.expovariate(rate / len(conversation.turns))
