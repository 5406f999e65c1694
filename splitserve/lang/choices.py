"""The methods by which `select` turns its choices' logprobs into a decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeAlias

from splitserve.errors import InvalidRequestError

# For each choice, each token as [logprob, id, text]. A text's first token has no logprob.
Scored: TypeAlias = Sequence[Sequence[list[Any]]]
MetaInfo: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class ChoiceMethod:
    """A way to rank choices.

    `rank` takes two lists of the choices' token logprobs. In the first, each choice follows the
    program's text, and in the second it has no text before it. `rank` returns a score for each
    choice, of which the largest wins, and extra fields for the call's `meta_info`.
    """

    rank: Callable[[Scored, Scored], tuple[Sequence[Any], MetaInfo]]
    needs_unconditional: bool = False  # whether `rank` uses its second argument

    def decide(self, in_context: Scored, alone: Scored) -> tuple[int, MetaInfo]:
        """Return the index of the best choice, and the call's `meta_info`. The first wins a tie."""
        if any(tokens[0][0] is None for tokens in in_context):
            message = "select: a text's first token has no logprob, so it needs more text before it"
            raise InvalidRequestError(message, "choices")
        scores, method_info = self.rank(in_context, alone)
        best = max(range(len(scores)), key=lambda index: scores[index])
        return best, {
            "normalized_prompt_logprobs": [_mean_logprob(tokens) for tokens in in_context],
            "input_token_logprobs": in_context,
            "output_token_logprobs": [[] for _ in in_context],
            **method_info,
        }


def _logprobs(tokens: Sequence[list[Any]]) -> list[float]:
    return [token[0] or 0.0 for token in tokens]


def _mean_logprob(tokens: Sequence[list[Any]]) -> float:
    return fmean(_logprobs(tokens))


def _by_mean(in_context: Scored, alone: Scored) -> tuple[list[float], MetaInfo]:
    """Score each choice by the mean logprob of its tokens."""
    return [_mean_logprob(tokens) for tokens in in_context], {}


def _token_by_token(in_context: Scored, alone: Scored) -> tuple[list[list[float]], MetaInfo]:
    """Score each choice by its list of logprobs, so that earlier tokens decide first.

    A choice with fewer tokens than the longest is padded with its mean logprob.
    """
    longest = max(len(tokens) for tokens in in_context)
    matrix = []
    for tokens in in_context:
        padding = [_mean_logprob(tokens)] * (longest - len(tokens))
        matrix.append(_logprobs(tokens) + padding)
    return matrix, {"greedy_logprob_matrix": matrix}


def _by_gain(in_context: Scored, alone: Scored) -> tuple[list[float], MetaInfo]:
    """Score each choice by how much the program's text raises its mean logprob."""
    gains = [
        _mean_logprob(conditional) - _mean_logprob(unconditional)
        for conditional, unconditional in zip(in_context, alone, strict=True)
    ]
    return gains, {
        "unconditional_token_logprobs": alone,
        "normalized_unconditional_prompt_logprobs": gains,
    }


token_length_normalized = ChoiceMethod(_by_mean)
greedy_token_selection = ChoiceMethod(_token_by_token)
unconditional_likelihood_normalized = ChoiceMethod(_by_gain, needs_unconditional=True)
