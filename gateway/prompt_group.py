"""A job's prompts, in the groups that go to one worker each, and the state of their choices."""

from collections.abc import Mapping

from splitserve.gateway import budget
from splitserve.gateway.cluster.generate_stream import TokensByChoice
from splitserve.gateway.cluster.submits import estimate_bytes
from splitserve.gateway.postprocess.choice import OutputProcessor
from splitserve.gateway.preprocess.preprocessor import TokenizedPrompt
from splitserve.reply import Chunk
from splitserve.request import Request, shared_length

_BYTES_PER_CHOICE = 4096  # its request, its detokenizer and its parser
_BYTES_PER_STOP_STRING = 200  # in each choice's detokenizer
_MAX_INLINE_TOKENS = 256


class PromptGroup:
    """Prompts whose choices all run on the same worker, and the state of those choices."""

    def __init__(self, prompts: Mapping[int, TokenizedPrompt]) -> None:
        """Set up the prompts' choices. Each prompt is under the index of its first choice."""
        self.unfinished: dict[int, Request] = {}  # by the index of the choice
        self.is_open_ended = all(prompt.options.max_tokens is None for prompt in prompts.values())
        self._has_stop_regex = any(prompt.options.stop_regex for prompt in prompts.values())
        self._processors: dict[int, OutputProcessor] = {}
        first_request = next(iter(prompts.values())).requests[0]
        self.submit_bytes = estimate_bytes(first_request)
        first_tokens = first_request.prompt
        self.num_tokens = len(first_tokens)  # What the others share with the first counts once.
        for first_choice, prompt in prompts.items():
            tokens = prompt.requests[0].prompt
            if tokens is not first_tokens:
                self.num_tokens += len(tokens) - shared_length(first_tokens, tokens)
            self._add(prompt, first_choice)

    async def process(self, new_tokens: TokensByChoice) -> list[Chunk]:
        """Return the chunks for some new tokens, and take ended choices out of `unfinished`.

        That cancels a choice, if the worker has not ended it.
        """
        num_tokens = sum(map(len, new_tokens.values()))
        if self._has_stop_regex or num_tokens > _MAX_INLINE_TOKENS:
            chunks, ended = await budget.run_in_thread(lambda: self._process(new_tokens))
        else:
            chunks, ended = self._process(new_tokens)
        for choice in ended:
            del self.unfinished[choice]
        return chunks

    def _add(self, prompt: TokenizedPrompt, first_choice: int) -> None:
        bytes_per_choice = _BYTES_PER_CHOICE + _BYTES_PER_STOP_STRING * len(prompt.options.stop)
        budget.charge(len(prompt.requests) * bytes_per_choice, "its choices")
        budget.checkpoint()
        processor = OutputProcessor(prompt, first_choice)
        for choice, request in enumerate(prompt.requests, first_choice):
            self.unfinished[choice] = request
            self._processors[choice] = processor

    def _process(self, new_tokens: TokensByChoice) -> tuple[list[Chunk], list[int]]:
        chunks = []
        ended = []
        for choice, tokens in new_tokens.items():
            new_chunks, has_ended = self._processors[choice].process(choice, tokens)
            chunks += new_chunks
            if has_ended:
                ended.append(choice)
        return chunks, ended


def group_prompts(
    prompts: Mapping[int, TokenizedPrompt], *, share_prefix: bool
) -> list[PromptGroup]:
    """Return one group of all the prompts if they share a prefix, or else a group for each."""
    if share_prefix:
        return [PromptGroup(prompts)]
    return [PromptGroup({first_choice: prompt}) for first_choice, prompt in prompts.items()]
