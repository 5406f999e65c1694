"""The supported model families. All share one decoder, so a family has no forward code.

To add a family:

1. Write a file here like `mistral.py`. It defines a `Family`, whose function turns a
   transformers config into `Traits`. It must import neither torch nor transformers, because
   `splitserve serve` reads this registry before it starts the processes that need them.
2. List the family in `FAMILIES` below.
3. If the decoder lacks something that the family needs, add a field for it to `Traits` and to
   `ModelSpec`, list the field in `models/digest.py`, and act on it in `models/loading/loader.py`
   or `models/decoder.py`.
4. Add a tiny config to `FAMILIES` in `tests/support/checkpoints.py`, so that the family's logits
   are compared with transformers', and add it to the lists in `docs/serving.md` and the README.
"""

from splitserve.models.families import llama, mistral, qwen2, qwen3
from splitserve.models.families.interface import Family

# The keys are the values of `model_type` in config.json.
FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_moe": qwen3.QWEN3_MOE,
}
