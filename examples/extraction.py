"""Extracts a record from each of many messages. The instructions and examples are computed once."""

from typing import Literal

from pydantic import BaseModel, Field

import splitserve as sgl


class Booking(BaseModel):
    route: Literal["North", "East", "South"]
    passengers: int = Field(ge=1, le=99)
    bicycle: bool


INSTRUCTIONS = """Turn each message into a ferry booking, in JSON. The North route goes to Gull \
Island, the East route to Pine Island, and the South route to the lighthouse."""
EXAMPLES = {
    "Two of us to Gull Island, please.": Booking(route="North", passengers=2, bicycle=False),
    "Just me and my bike, to Pine Island.": Booking(route="East", passengers=1, bicycle=True),
    "We are five and want to see the lighthouse.": Booking(
        route="South", passengers=5, bicycle=False
    ),
}
MESSAGES = [
    "Three tickets to Pine Island.",
    "I would like to take my bicycle to Gull Island.",
    "A class of 24 is visiting the lighthouse.",
    "Four adults for the North route, no bikes.",
    "Can two cyclists get to Pine Island with their bikes?",
    "One to the lighthouse.",
]


@sgl.function
def extract(s, message):
    """Turn one message into JSON under the booking's schema."""
    s += sgl.system(INSTRUCTIONS)
    for example, booking in EXAMPLES.items():
        s += sgl.user(example) + sgl.assistant(booking.model_dump_json())
    s += sgl.user(message)
    s += sgl.assistant(sgl.gen("booking", schema=Booking))


def main(backend):
    """Return a booking for each message."""
    rows = [{"message": message} for message in MESSAGES]
    states = extract.run_batch(rows, temperature=0, progress_bar=True, backend=backend)
    return [Booking.model_validate_json(state["booking"]) for state in states]


if __name__ == "__main__":
    with sgl.Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
        print(*main(engine), sep="\n")
