"""The Valkey store on a real server: when the server is full, and with awkward passwords."""

import string
import traceback
from urllib.parse import quote

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st
from redis.connection import parse_url as client_options

from splitserve.errors import StartupError
from splitserve.transfer.tiers.storage import open_store
from splitserve.transfer.tiers.valkey_url import is_url, parse_url
from tests.support.valkey import valkey

MAXMEMORY = 40_000_000
RECORD = bytes(2**18 + 300)  # Just over a power of two, the allocator adds a quarter.


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with valkey(tmp_path_factory.mktemp("valkey")) as process:
        yield process


@pytest.fixture
def server(running_server):
    """An empty server with the default policy. Its `client` is another user of it."""
    host, port = running_server.address.split(":")
    with redis.Redis(host, int(port), password="hunter2") as client:
        client.execute_command("FLUSHALL SYNC")  # By default the memory is freed later.
        client.config_set("maxmemory", MAXMEMORY, "maxmemory-policy", "noeviction")
        running_server.client = client
        yield running_server


def add_user(server, password, *rules):
    server.client.execute_command("ACL SETUSER me reset on ~* +@all", f">{password}", *rules)


def save(store, number):
    """Write a page as the storage tier does, and check that it is there."""
    assert store.touch([str(number)]) == [False]
    store.put(str(number), RECORD)
    assert store.get([str(number)], len(RECORD)) == [RECORD]


@pytest.mark.parametrize("share", [0.85, 10])
def test_a_store_leaves_room_for_the_servers_other_clients(server, share):
    store = open_store(server.url, int(share * MAXMEMORY))
    for number in range(200):
        save(store, number)
        server.client.set("theirs", bytes(1000))
    assert 0.8 * MAXMEMORY < server.client.info("memory")["used_memory"] < MAXMEMORY
    assert store.touch(["0", "199"]) == [False, True]


@pytest.mark.parametrize("rules", [[], ["-info"]])
def test_a_server_that_is_already_too_full_is_relieved(server, rules):
    add_user(server, "x", *rules)
    store = open_store(f"redis://me:x@{server.address}", MAXMEMORY)
    for number in range(80):
        save(store, number)
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] - 10**6)
    with pytest.raises(redis.OutOfMemoryError):
        server.client.set("theirs", 1)
    save(store, 80)
    server.client.set("theirs", 1)
    assert store.touch(["0", "40"]) == [False, True]


def test_a_server_full_of_other_data_is_left_alone_unless_it_evicts(server):
    store = open_store(server.url, MAXMEMORY)
    for number in range(100):
        server.client.set(f"theirs{number}", RECORD)
    used_memory = server.client.info("memory")["used_memory"]
    server.client.config_set("maxmemory", int(1.05 * used_memory))
    with pytest.raises(OSError, match="no room"):
        save(store, 0)
    assert server.client.dbsize() == 100
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    save(store, 0)


def test_an_emptied_page_is_returned_so_that_it_is_found_damaged(server):
    server.client.set("{splitserve}:0", b"")
    assert open_store(server.url, MAXMEMORY).get(["0", "1"], len(RECORD)) == [b""]


@pytest.mark.parametrize("password", ["ab/cd+e=", "12/34", "a?b#c", "[a]@b:c/d", "100%", "é&\\"])
def test_a_password_works_escaped_or_not(server, password):
    add_user(server, password)
    for number, written in enumerate([password, quote(password, safe="")]):
        store = open_store(f"valkey://me:{written}@{server.address}/0", MAXMEMORY)
        save(store, number)
        assert str(store) == server.address


@given(
    st.text(string.punctuation.replace("%", "") + "Z1 ", min_size=1),
    st.sampled_from(["", "me", "me@here"]),
    st.sampled_from(["store", "store:1/2", "[::1]:1?db=2"]),
)
def test_any_password_is_read_whole_or_else_nothing_is_shown(password, user, rest):
    url = parse_url(f"redis://{user}:{password}@{rest}")
    if url.address:
        assert rest.startswith(url.address)
        assert client_options(url.escaped)["password"] == password
    else:
        assert "?" in password and "=" in password


@pytest.mark.parametrize(
    "url",
    [
        "redis://me%40here:a%2Fb@store:1/2",
        "redis://me@here:a@b:c@[::1]:1",
        "rediss://:a@store?ssl_ca_certs=/a@b/ca.pem",
        "redis://store/0?password=a@b",
        "redis://:6379",
        "redis://",
        "unix://:a@/run/a@b/store?db=1",
        "unix:///run/a@b/store",
    ],
)
def test_a_standard_url_means_what_it_means_to_the_client(url):
    assert client_options(parse_url(url).escaped) == client_options(url)
    assert open_store(url, 1)  # It does not connect yet.


@pytest.mark.parametrize("folder", ["pages", "/mnt/a:b@c", "./a:b@c", "redis", "me@here"])
def test_a_folder_is_no_url(folder):
    assert not is_url(folder)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:SECRET",
        "redis://me:SECRET/SECRET",
        "redis://:SECRET@store:99999",
        "redis://:SECRET@[SECRET]",
        "redis://store?password=a&SECRET=b",
        "redis://:1?SECRET=b@store",
        "redis:/:SECRET@store",
        ":SECRET@store:6379",
        "store:6379?password=SECRET",
        "http://:SECRET@store",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match="--hicache-storage") as refusal:
        open_store(url, 1)
    assert "secret" not in "".join(traceback.format_exception(refusal.value)).lower()


def test_a_server_that_repeats_the_password_is_not_quoted(tmp_path):
    without_login = "--rename-command", "AUTH", "", "--rename-command", "HELLO", ""
    with valkey(tmp_path, *without_login, "--requirepass", "") as server:
        store = open_store(server.url, MAXMEMORY)
        with pytest.raises(OSError, match="unknown command") as fault:
            store.get(["0"], 1)
    assert "hunter2" not in "".join(traceback.format_exception(fault.value))
