"""Finding a model's files, and naming their content."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from splitserve.errors import StartupError, first_line

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_HEAD_FILES = (
    "medusa_lm_head.safetensors", "medusa_lm_head.pt", "model.safetensors", "pytorch_model.bin",
)  # fmt: skip
_INDEX = "model.safetensors.index.json"


def fetch(model: str, *, weights: bool) -> Path:
    """The folder of a model given by folder or hub name. Downloads what is missing."""
    if local := _local(model):
        _check_architecture(local, model)
        return local
    folder = _download(model, "config.json", *_SMALL_FILES)
    _check_architecture(folder, model)  # Before gigabytes are spent on it.
    if weights:
        folder = _download(model, "config.json", *_SMALL_FILES, *_weight_names(folder))
    return folder


def fetch_head(model: str) -> Path:
    """The file of a drafting head's weights. Its config is beside it."""
    for name in _HEAD_FILES:
        folder = _local(model) or _download(model, "config.json", name)
        if (folder / name).is_file():
            return folder / name
    raise StartupError(f"the head {model} has none of {', '.join(_HEAD_FILES)}")


def fetch_adapter(path: str) -> Path:
    return _local(path) or _download(path, "adapter_config.json", "adapter_model.safetensors")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: it does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in _weight_names(folder)]
    for file in files:
        if not file.is_file():
            raise StartupError(f"{file} is missing: weights must be in safetensors format")
    return files


def vocabulary_files(folder: Path) -> list[Path]:
    candidates = (folder / name for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    return [path for path in candidates if path.is_file()][:1]


def digest(files: Iterable[Path]) -> str:
    state = xxhash.xxh3_64()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
    return state.hexdigest()


def _local(model: str) -> Path | None:
    local = Path(os.path.expanduser(model))
    if not local.is_dir() and (model.startswith(("/", ".", "~")) or local.exists()):
        raise StartupError(f"{model} is not a folder")
    return local if local.is_dir() else None


def _weight_names(folder: Path) -> list[str]:
    if (folder / _INDEX).is_file():
        return sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    return ["model.safetensors"]


def _download(name: str, config: str, *patterns: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # The file names the commit: a mirror's page about a model may lag behind its files.
        commit = Path(hf_hub_download(name, config)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=[*patterns]))
    except errors.RemoteEntryNotFoundError as error:
        raise StartupError(f"the repository {name} has no {config}") from error
    except errors.GatedRepoError as error:
        raise StartupError(f"{name} is gated: get access and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{name} is neither a folder nor a repository that the Hugging Face hub shows"
            " you: check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise StartupError(
            f"{name} is not a folder and cannot be downloaded: check the name and the"
            f" network ({first_line(error.__cause__ or error)})"
        ) from error


def _check_architecture(folder: Path, model: str) -> None:
    if not (folder / "config.json").is_file():
        raise StartupError(f"the model {model} has no config.json")
    config = read_json(folder / "config.json")
    family = str(config.get("model_type"))
    declared = config.get("architectures") or [FAMILIES.get(family, family)]
    if FAMILIES.get(family) not in declared:
        raise StartupError(
            f"the model {model} has the unsupported architecture {declared[0]} ({family});"
            f" the supported ones are {', '.join(FAMILIES.values())}"
        )
