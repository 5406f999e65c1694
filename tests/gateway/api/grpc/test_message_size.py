"""Measuring a protobuf message without parsing it."""

from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from splitserve.errors import InvalidRequestError
from splitserve.gateway.api.grpc.message_size import MessageSize, measure, split_between_fields
from splitserve.proto.v1 import inference_pb2 as pb

REQUEST = pb.GenerateRequest(
    prompts=[{"text": "abc"}, {"text": "é"}, {"tokens": {"ids": [1, 300, 2**32 - 1]}}],
    temperature=0.5,
    seed=-1,
    logit_bias={5: 1.0},
).SerializeToString()


def test_it_counts_what_a_message_holds():
    assert measure(REQUEST, pb.GenerateRequest.DESCRIPTOR) == MessageSize(
        num_fields=12, num_messages=5, num_packed_numbers=3, string_bytes=3 + 4 * 2
    )


def test_a_long_list_is_refused_by_name_before_its_end_is_read():
    part = pb.GenerateRequest(prompt={"messages": {"messages": [{}] * 40_000}})
    with pytest.raises(InvalidRequestError, match=r"^prompt\.messages\.messages: has too many"):
        measure(part.SerializeToString() + b"\xff", pb.GenerateRequest.DESCRIPTOR)


@given(st.integers(0, len(REQUEST)), st.integers(0, 3), st.binary(max_size=4))
def test_damage_is_only_ever_a_decode_error(position, num_removed, inserted):
    data = REQUEST[:position] + inserted + REQUEST[position + num_removed :]
    with suppress(DecodeError):
        assert measure(data, pb.GenerateRequest.DESCRIPTOR).num_fields <= len(data) // 2


def test_the_parts_of_a_large_message_merge_to_the_whole():
    request = pb.GenerateRequest(prompts=[{"text": letter * 200_000} for letter in "abcde"], n=2)
    parts = list(split_between_fields(request.SerializeToString()))
    merged = pb.GenerateRequest()
    for part in parts:
        merged.MergeFromString(part)
    assert (len(parts), merged) == (3, request)


def test_the_fields_of_a_newer_client_are_skipped():
    unknown = bytes([0xF8, 0x7F, 1, 0xFA, 0x7F, 2, 0xFF, 0xFF])
    assert measure(unknown, pb.GenerateRequest.DESCRIPTOR) == MessageSize(num_fields=2)
