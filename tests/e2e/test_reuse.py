"""A shared prefix is computed once and transferred once, unless cache salts keep it apart."""

from tests.support.prompts import answer, prose
from tests.support.servers import at_once


def test_sixteen_questions_compute_and_move_a_cold_document_once(split):
    document = split.client.tokenize(prose("document", 700))[:640]
    prompts = [[*document, *range(1000 * n, 1000 * n + 25)] for n in range(1, 17)]
    results = at_once(lambda prompt: split.client.generate(prompt, max_tokens=2), prompts)
    traces = [result.finish.trace for result in results]
    assert sum(trace.computed for trace in traces) == 640 + 16 * 25
    assert sum(trace.transferred for trace in traces) == 640 + 16 * 24
    assert sorted(trace.cached for trace in traces) == [0] + [640] * 15


def test_different_salts_share_nothing(split):
    def trace(salt):
        return split.client.generate(range(500, 565), max_tokens=1, cache_salt=salt).finish.trace

    for cold in [*at_once(trace, ["a", "b", "", None]), trace("c")]:
        assert (cold.cached, cold.computed, cold.transferred) == (0, 65, 64)
    warm = trace("a")
    assert (warm.cached, warm.computed, warm.transferred) == (64, 1, 0)


def test_a_hit_on_the_prefill_worker_is_cached_and_moved(cramped):
    def trace(prompt, max_tokens):
        return cramped.client.generate(prompt, max_tokens=max_tokens, ignore_eos=True).finish.trace

    prompt = range(700, 765)
    trace(prompt, max_tokens=1)
    # This takes the decode worker's whole pool, and never reaches the prefill worker.
    trace([5], max_tokens=383)
    again = trace(prompt, max_tokens=1)
    assert (again.cached, again.computed, again.transferred) == (64, 1, 64)


def test_the_next_turn_takes_the_answer_from_the_decode_worker(split, plain):
    def prefill_tokens():
        name = "splitserve_worker_prompt_tokens_total"
        sources = "cache", "peer", "computed"
        return [split.metric(name, role="prefill", source=source) for source in sources]

    first = split.client.generate(range(900, 920), max_tokens=50, ignore_eos=True)
    before = prefill_tokens()
    prompt = [*range(900, 920), *first.token_ids, *range(30)]
    second = split.client.generate(prompt, max_tokens=4, seed=1)
    assert (second.finish.trace.cached, second.finish.trace.transferred) == (64, 35)
    assert [now - then for now, then in zip(prefill_tokens(), before, strict=True)] == [16, 48, 35]
    assert answer(second) == answer(plain.client.generate(prompt, max_tokens=4, seed=1))
    split.wait_until_idle()
