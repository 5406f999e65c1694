"""Parsing and writing HOST:PORT, and binding it."""

import socket

import pytest

from splitserve.rpc import network


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("127.0.0.1:0", "127.0.0.1", 0),
        ("decode.example:65535", "decode.example", 65535),
        ("[::1]:30000", "::1", 30000),
    ],
)
def test_an_address_is_parsed_and_written_back(text, host, port):
    assert network.parse_address(text) == (host, port)
    assert network.address(host, port) == text


def test_an_ipv6_host_needs_no_brackets():
    assert network.parse_address("::1:30000") == ("::1", 30000)


@pytest.mark.parametrize(
    "text", ["", "host", "host:", ":80", "host:http", "host:-1", "host:65536", "http://host:80"]
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="is not HOST:PORT"):
        network.parse_address(text)


def test_the_ipv6_wildcard_falls_back_on_a_machine_without_ipv6(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with network.bind("::", 0, "--port") as bound:  # It never listens.
        assert bound.getsockname()[0] == "0.0.0.0"
