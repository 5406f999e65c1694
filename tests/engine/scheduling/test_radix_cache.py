"""Page hashes, and what the prefix cache keeps and evicts."""

import pytest

from splitserve.common.page_hash import hash_pages, namespace
from splitserve.engine.scheduling.radix_cache import PageCounts, RadixCache


def page_hashes(tokens, salt=None):
    return hash_pages(namespace(salt), tokens, 2)


def insert(cache, tokens):
    """Put the pages of these tokens in the cache, as a sequence that then finishes would."""
    hashes = page_hashes(tokens)
    pages = cache.match(hashes)
    cache.hold(pages)
    for page_hash in hashes[len(pages) :]:
        (page,) = cache.allocate(1)
        pages.append(cache.publish(page, page_hash))
    cache.release(pages)


def test_a_page_hash_covers_the_whole_prefix_and_the_salt():
    assert page_hashes([1, 2, 3, 4, 5]) == page_hashes([1, 2, 3, 4])
    assert page_hashes([1, 2, 3, 4])[1] != page_hashes([9, 2, 3, 4])[1]
    assert len({page_hashes([1, 2], salt)[0] for salt in (None, "", "null", "a")}) == 4


def test_the_least_recently_used_leaf_goes_first():
    cache = RadixCache(pages=4, page_size=2)
    left = [1, 1, 2, 2, 3, 3]
    right = [1, 1, 4, 4]
    for tokens in (left, right, left):
        insert(cache, tokens)
    matches = []
    for _ in range(4):
        cache.allocate(1)
        num_left = cache.num_matched_pages(page_hashes(left))
        num_right = cache.num_matched_pages(page_hashes(right))
        matches.append((num_left, num_right))
    assert matches == [(3, 1), (2, 1), (1, 1), (0, 0)]


def test_held_pages_are_never_evicted():
    cache = RadixCache(pages=3, page_size=2)
    insert(cache, [1, 1, 2, 2])
    cache.hold(cache.match(page_hashes([1, 1])))
    assert cache.counts() == PageCounts(free=1, cached=1, held=1, quarantined=0, total=3)
    with pytest.raises(ValueError, match="2 available"):
        cache.allocate(3)


def test_without_reuse_nothing_is_kept_or_awaited():
    cache = RadixCache(pages=3, page_size=2, reuse=False)
    cache.mark_pending(page_hashes([1, 1]), "someone")
    assert cache.producer(page_hashes([1, 1])[0]) is None
    insert(cache, [1, 1])
    assert cache.counts().free == 3


def test_a_page_that_was_reused_is_not_where_it_was_even_under_the_same_hash():
    cache = RadixCache(pages=1, page_size=2)
    insert(cache, [1, 1])
    before = cache.locate(page_hashes([1, 1])[0])
    insert(cache, [2, 2])
    assert cache.locate(page_hashes([1, 1])[0]) is None
    insert(cache, [1, 1])
    assert cache.locate(page_hashes([1, 1])[0]) not in (None, before)
