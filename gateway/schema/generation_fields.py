"""The fields with which OpenAI, vLLM, SGLang and llama.cpp change an answer.

A request to generate honours those that its body declares, and refuses the rest by name. Any other
key cannot change the answer, and is accepted unless it looks like a misspelling.
"""

import difflib
import re
from functools import lru_cache
from typing import NamedTuple


class Unsupported(NamedTuple):
    """The values with which a field has no effect, and what to do instead of using it."""

    neutral_values: tuple[object, ...] = ()
    advice: str = ""

    def has_effect(self, value: object) -> bool:
        return value not in self.neutral_values and value not in ([], {})


def unsupported(names: str, *neutral_values: object, advice: str = "") -> dict[str, Unsupported]:
    """Return the entries of a table for some names, which spaces separate."""
    return dict.fromkeys(names.split(), Unsupported(neutral_values, advice))


_SAMPLING = unsupported(
    "n max_tokens max_completion_tokens max_new_tokens max_output_tokens min_tokens min_new_tokens"
    " temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty"
    " repeat_penalty n_predict logit_bias seed sampling_seed stop stop_sequences stop_regex"
    " stop_token_ids ignore_eos skip_special_tokens no_stop_trim include_stop_str_in_output"
    " allowed_token_ids bad_words logprobs top_logprobs prompt_logprobs response_format json_schema"
    " regex ebnf lark grammar choices structural_tag structured_outputs guided_json guided_regex"
    " guided_choice guided_grammar tools tool_choice parallel_tool_calls reasoning_effort"
    " thinking_budget thinking_token_budget max_thinking_tokens chat_template_kwargs"
    " continue_final_message add_generation_prompt truncate_prompt_tokens add_special_tokens"
    " cache_salt"
)
_STATELESS = "a gateway keeps no conversation, so send the whole history each time"
GENERATION_FIELDS: dict[str, Unsupported] = {
    **_SAMPLING,
    # These belong to other routes, or to another level of the body.
    **unsupported("messages prompt input input_ids sampling_params instructions system functions"),
    **unsupported("function_call thinking reasoning enable_thinking output_config lora_path"),
    **unsupported("echo return_logprob return_token_ids", False),
    **unsupported("extra_body", advice="put its fields in the body itself"),
    # OpenAI's and Anthropic's.
    **unsupported("best_of beam_width", 1, advice="use n, and choose by the logprobs"),
    **unsupported("modalities", ["text"], advice="only text is generated"),
    **unsupported("suffix", "", advice="write the model's own tokens for infilling in the prompt"),
    **unsupported("audio web_search_options mcp_servers"),
    **unsupported("previous_response_id conversation session_params", advice=_STATELESS),
    **unsupported("background", False, advice="stream the reply instead"),
    # vLLM's.
    **unsupported("use_beam_search early_stopping", False, advice="beam search is not implemented"),
    **unsupported("length_penalty", 1, advice="beam search is not implemented"),
    **unsupported("chat_template", advice="start the server with --chat-template"),
    **unsupported("whitespace_pattern guided_whitespace_pattern", ""),
    **unsupported("disable_any_whitespace disable_additional_properties", False),
    **unsupported("spaces_between_special_tokens include_reasoning detokenize", True),
    **unsupported("truncation_side", "left"),
    **unsupported("mm_processor_kwargs", advice="start the server with --mm-processor-kwargs"),
    **unsupported("return_tokens_as_token_ids", False, advice="use return_token_ids"),
    **unsupported("documents logits_processors prompt_embeds vllm_xargs repetition_detection"),
    **unsupported("logprob_token_ids token_ids_logprob token_ids_logprob_rows"),
    **unsupported("kv_transfer_params bootstrap_host", advice="the gateway pairs the workers"),
    # SGLang's.
    **unsupported("separate_reasoning stream_reasoning", True),
    **unsupported("return_hidden_states return_routed_experts return_sampling_mask", False),
    **unsupported("return_indexer_topk return_entropy return_prompt_token_ids", False),
    **unsupported("image_data", advice="put each image in a message, as an image_url part"),
    **unsupported("video_data audio_data input_embeds", advice="input is text and images"),
    **unsupported("custom_logit_processor custom_params positional_embed_overrides watermark"),
    **unsupported("extra_key", advice="use cache_salt"),
    **unsupported("lora_id lora", advice="name the adapter in model"),
    # llama.cpp's.
    **unsupported("typical_p typ_p tfs_z", 1),
    **unsupported(
        "top_a mirostat dynatemp_range xtc_probability dry_multiplier n_probs n_indent", 0
    ),
    **unsupported("top_n_sigma", -1, 0),
    **unsupported("repeat_last_n", -1, advice="the penalties cover the whole context"),
    **unsupported("samplers grammar_triggers"),
    **unsupported("grammar_lazy post_sampling_probs", False),
    **unsupported("return_tokens", False, advice="use return_token_ids"),
    **unsupported("n_cmpl", 1, advice="use n"),
    **unsupported("temp", advice="use temperature"),
    **unsupported("adaptive_target t_max_predict_ms", -1, 0),
    **unsupported("reasoning_budget thinking_budget_tokens", -1, advice="use thinking_budget"),
    **unsupported("reasoning_format", "auto", "deepseek", advice="use separate_reasoning"),
    **unsupported("parse_tool_calls", True),
}

_LOOKALIKES = {"speed", "prompt_cache_key", "prompt_cache_options"}
_MIN_SIMILARITY = 0.84
_MAX_NAME_CHARACTERS = 40


def likely_meant(name: str) -> str | None:
    """Return the sampling field that an unknown key seems to be a misspelling of, if any."""
    if len(name) > _MAX_NAME_CHARACTERS or name in _LOOKALIKES:
        return None
    return _closest(re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower())


@lru_cache(1024)
def _closest(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, _SAMPLING, 1, _MIN_SIMILARITY)), None)
