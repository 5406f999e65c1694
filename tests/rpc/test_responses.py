"""A stream's events are read as they were written, whichever of them went in columns."""

from hypothesis import given
from hypothesis import strategies as st

from splitserve.errors import InvalidRequestError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Token, Trace
from splitserve.rpc import wire
from splitserve.rpc.responses import ResponseReader, ResponseWriter

BRANCHES = 0, 1, 2
KINDS = "plain", "plain", "traced", "last", "error", "cancel", "flush"


@given(st.lists(st.tuples(st.sampled_from(BRANCHES), st.sampled_from(KINDS)), max_size=40))
def test_events_keep_their_order_and_their_traces(script):
    wakes = []
    writer = ResponseWriter(on_first_event=lambda: wakes.append(True))
    reader = ResponseReader()
    for branch_id in BRANCHES:
        reader.open(branch_id)
    traces = {}
    ended = set()
    cancelled = set()
    unread = []

    for number, (branch_id, kind) in enumerate([*script, (0, "flush")], start=1):
        if kind == "flush":
            response = writer.take_response()
            assert bool(response) == bool(unread) == bool(wakes)
            if response:
                received = pb.GenerateResponse.FromString(response.SerializeToString())
                events = [(branch, repr(event)) for branch, event in reader.read(received)]
                assert events == [event for event in unread if event[0] not in cancelled]
            unread.clear()
            wakes.clear()
        elif kind == "cancel":
            reader.close(branch_id)
            cancelled.add(branch_id)
        elif branch_id not in ended:
            if kind == "plain" and branch_id in traces:
                event = Token(number, -0.5, traces[branch_id], untraced_ms=float(number))
                writer.add_plain_token(branch_id, event)
            else:
                trace = traces[branch_id] = Trace.read(pb.Trace(decode_ms=number))
                event = Token(number, -0.5, trace, finish="stop" if kind == "last" else None)
                if kind == "error":
                    event = InvalidRequestError("wrong")
                writer.add_output(wire.encode_output(branch_id, event))
            unread.append((branch_id, repr(event)))
            if kind in ("last", "error"):
                ended.add(branch_id)
