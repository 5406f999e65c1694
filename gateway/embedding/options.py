"""The fields of a call to embed or to rerank, which HTTP and gRPC share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from splitserve.gateway.schema.base import Priority, StrictModel
from splitserve.gateway.schema.prompts import Prompts, is_batch
from splitserve.request import MAX_CHOICES


def _text_of(value: Any) -> Any:
    """Unwrap a text that is given as an object, as Cohere's and Jina's APIs allow."""
    return value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value


_Text = Annotated[str, BeforeValidator(_text_of)]


class PoolingOptions(StrictModel):
    """The fields that both calls have."""

    model: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 stands for the model's limit.
    cache_salt: str | None = Field(None, max_length=1024)
    priority: Priority = 0


class EmbedOptions(PoolingOptions):
    """A call for the vectors of some texts, or of lists of token ids."""

    input: Prompts
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None

    @property
    def inputs(self) -> list[str | list[int]]:
        """The inputs as a list, even if there is only one."""
        inputs: Any = self.input if is_batch(self.input) else [self.input]
        return list(inputs)


class RerankOptions(PoolingOptions):
    """A call to order documents by their relevance to a query."""

    query: _Text
    documents: list[_Text] = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)
    top_n: int = Field(0, ge=0)  # 0 gives all, as in vLLM.
    instruction: str | None = None
    max_tokens_per_doc: int | None = Field(None, ge=1)
