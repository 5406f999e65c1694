"""Seeded requests, whose tokens and logprobs are held."""

import uuid

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [{"role": "user", "content": "Name a city on a river, and say why people settled there."}]
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "on_river": {"type": "boolean"}},
    "required": ["city", "on_river"],
    "additionalProperties": False,
}
OPTIONS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1.0, "seed": 1},
    "truncated": {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "seed": 2},
    "penalties": {
        "temperature": 0.8,
        "presence_penalty": 1.0,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.3,
        "logit_bias": {30: -5.0},
        "seed": 3,
    },
    "json_schema": {"temperature": 1.0, "json_schema": _CITY, "seed": 4},
    "regex": {"temperature": 1.0, "regex": r"[A-Z][a-z]{3,9}, since [0-9]{4}\.", "seed": 5},
}


def describe_answer(client, name):
    """Generate one of the answers. Its prompt's pages must come from a prefill worker."""
    # A new salt keeps the prompt out of the decode worker's cache.
    answer = client.generate(PROMPT, max_tokens=20, cache_salt=uuid.uuid4().hex, **OPTIONS[name])
    assert answer.finish.trace.transferred > 0
    return {
        "text": answer.text,
        "finish_reason": answer.finish.reason,
        "token_ids": list(answer.token_ids),
        "logprobs": list(answer.logprobs),
    }
