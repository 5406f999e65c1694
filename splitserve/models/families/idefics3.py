"""Idefics3 and SmolVLM: a Llama, and a SigLIP tower that sees an image as square tiles."""

from typing import Any

from splitserve.models.families._common import Family
from splitserve.models.families._siglip import siglip
from splitserve.models.vision.spec import ConnectorSpec, LinearSpec, VisionSpec


def _read_vision(config: Any) -> VisionSpec:
    projection = LinearSpec("connector.modality_projection.proj", config.text_config.hidden_size)
    return siglip(
        config.vision_config,
        merge_size=config.scale_factor,
        connector=ConnectorSpec(linears=(projection,)),
        processor="idefics3",
        image_token=config.image_token_id,
    )


FAMILIES = {
    "idefics3": Family("Idefics3ForConditionalGeneration", read_vision=_read_vision),
    "smolvlm": Family("SmolVLMForConditionalGeneration", read_vision=_read_vision),
}
