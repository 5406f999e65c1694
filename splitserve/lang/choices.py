"""The ways in which `select` turns its choices' logprobs into a decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeAlias

from splitserve.errors import InvalidRequestError

# For each choice, each token as [logprob, id, text]. A text's first token has no logprob.
Scored: TypeAlias = Sequence[Sequence[list[Any]]]
_Rank: TypeAlias = Callable[[Scored, Scored], tuple[Sequence[Any], dict[str, Any]]]


@dataclass(frozen=True)
class ChoiceMethod:
    rank: _Rank  # gives each choice's merit, and facts for the meta info
    needs_unconditional: bool = False

    def decide(self, in_context: Scored, alone: Scored) -> tuple[int, dict[str, Any]]:
        """The index of the best choice, or of the first among equals, and the meta info."""
        if any(tokens[0][0] is None for tokens in in_context):
            message = "select: a text's first token has no logprob, so it needs more text before it"
            raise InvalidRequestError(message, "choices")
        merits, facts = self.rank(in_context, alone)
        return max(range(len(merits)), key=merits.__getitem__), {
            "normalized_prompt_logprobs": [fmean(_logprobs(each)) for each in in_context],
            "input_token_logprobs": in_context,
            "output_token_logprobs": [[] for _ in in_context],
            **facts,
        }


def _logprobs(tokens: Sequence[list[Any]]) -> list[float]:
    return [token[0] or 0.0 for token in tokens]


def _by_mean(in_context: Scored, alone: Scored) -> tuple[list[float], dict[str, Any]]:
    return [fmean(_logprobs(each)) for each in in_context], {}


def _token_by_token(in_context: Scored, alone: Scored) -> tuple[list[list[float]], dict[str, Any]]:
    """The likeliest first token wins, then the second. A short choice goes on with its mean."""
    width, rows = max(map(len, in_context)), map(_logprobs, in_context)
    matrix = [row + [fmean(row)] * (width - len(row)) for row in rows]
    return matrix, {"greedy_logprob_matrix": matrix}


def _by_gain(in_context: Scored, alone: Scored) -> tuple[list[float], dict[str, Any]]:
    """How much likelier the context makes each choice."""
    pairs = zip(in_context, alone, strict=True)
    gains = [fmean(_logprobs(given)) - fmean(_logprobs(bare)) for given, bare in pairs]
    facts = {
        "unconditional_token_logprobs": alone,
        "normalized_unconditional_prompt_logprobs": gains,
    }
    return gains, facts


token_length_normalized = ChoiceMethod(_by_mean)
greedy_token_selection = ChoiceMethod(_token_by_token)
unconditional_likelihood_normalized = ChoiceMethod(_by_gain, needs_unconditional=True)
