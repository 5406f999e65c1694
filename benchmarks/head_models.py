"""EAGLE, EAGLE-3 and Medusa heads in plain torch, with their published tensor names.

They share no code with the server, and number positions as their papers do: a head's row i is
the target's state at token i, with token i + 1.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, silu, smooth_l1_loss
from transformers.models.llama import modeling_llama as llama

DEPTH = 3  # of a draft


class Text(NamedTuple):
    """A prompt and its greedy continuation, with the target's view of them."""

    tokens: Tensor
    prompt_length: int
    final: Tensor  # [token, hidden]: after the last norm
    tapped: Tensor  # [token, 3 * hidden]: the inputs of an early, a middle and a late layer


class Head(nn.Module):
    """It is trained only on the logits of `common` tokens, which makes that quick."""

    def __init__(self, target: Any, common: Tensor) -> None:
        super().__init__()
        self.config, self.common = target.config, common
        self.embedding = target.get_input_embeddings().weight.detach()
        self.output = target.get_output_embeddings().weight.detach()
        self.common_output, self.place = self.output[common], torch.full((len(self.output),), -100)
        self.place[common] = torch.arange(len(common))

    def loss(self, text: Text) -> Tensor:
        raise NotImplementedError

    def draft(self, text: Text, length: int, count: int) -> list[int]:
        """Greedy guesses at what follows the first `length` tokens."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        config = self.config.to_dict() | {"num_hidden_layers": 1, "tie_word_embeddings": False}
        (folder / "config.json").write_text(json.dumps(config))


class _Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return x + silu(self.linear(x))


class Medusa(Head):
    def __init__(self, target: Any, common: Tensor) -> None:
        super().__init__(target, common)
        hidden = self.config.hidden_size
        self.heads = nn.ModuleList(
            nn.Sequential(_Block(hidden), nn.Linear(hidden, len(common), bias=False))
            for _ in range(DEPTH)
        )

    def loss(self, text: Text) -> Tensor:
        start, wanted = text.prompt_length - 2, self.place[text.tokens]
        return torch.stack(
            [
                cross_entropy(head(text.final[start:-ahead]), wanted[start + ahead :])
                for ahead, head in enumerate(self.heads, 2)
            ]
        ).sum()

    def draft(self, text: Text, length: int, count: int) -> list[int]:
        return [int(self.common[head(text.final[length - 2]).argmax()]) for head in self.heads][
            :count
        ]

    def save(self, folder: Path) -> None:
        tensors = self.heads.state_dict()
        for name in (f"{head}.1.weight" for head in range(DEPTH)):
            # The other tokens get the mean of these rows, which is never the largest logit.
            whole = tensors[name].mean(0).repeat(len(self.output), 1)
            tensors[name] = whole.index_copy(0, self.common, tensors[name])
        torch.save(
            {name: own.half() for name, own in tensors.items()}, folder / "medusa_lm_head.pt"
        )
        config = {"medusa_num_heads": DEPTH, "medusa_num_layers": 1}
        (folder / "config.json").write_text(json.dumps(config))


class _Layer(nn.Module):
    def __init__(self, config: Any, inputs: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = llama.LlamaAttention(config, 0), llama.LlamaMLP(config)
        self.post_attention_layernorm = _norm(config)
        self.rotary_emb = llama.LlamaRotaryEmbedding(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(inputs * config.hidden_size, width, bias=False))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        angles = self.rotary_emb(x, torch.arange(len(x))[None])
        causal = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
        x = residual + self.self_attn(x[None], angles, causal)[0][0]
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


def _norm(config: Any) -> nn.Module:
    return nn.RMSNorm(config.hidden_size, config.rms_norm_eps)


class _Autoregressive(Head):
    def states(self, text: Text) -> Tensor:
        raise NotImplementedError

    def choose(self, state: Tensor) -> int:
        raise NotImplementedError

    def draft(self, text: Text, length: int, count: int) -> list[int]:
        tokens, states = text.tokens[1:length].tolist(), self.states(text)[: length - 1]
        for _ in range(count):
            states = torch.cat((states, self(self.embedding[tokens], states)[-1:]))
            tokens.append(self.choose(states[-1]))
        drafted: list[int] = tokens[length - 1 :]
        return drafted


class Eagle(_Autoregressive):
    def __init__(self, target: Any, common: Tensor) -> None:
        super().__init__(target, common)
        self.fc = nn.Linear(2 * self.config.hidden_size, self.config.hidden_size)
        self.layers = nn.ModuleList([_Layer(self.config, inputs=1)])

    def forward(self, embedded: Tensor, states: Tensor) -> Any:
        x = self.fc(torch.cat((embedded, states), dim=1))
        return self.layers[0](x, x)

    def states(self, text: Text) -> Tensor:
        return text.final

    def choose(self, state: Tensor) -> int:
        return int(linear(state, self.output).argmax())

    def loss(self, text: Text) -> Tensor:
        start = text.prompt_length - 2
        made = self(self.embedding[text.tokens[1:-1]], text.final[:-2])[start:]
        wanted = self.place[text.tokens[start + 2 :]]
        missed = cross_entropy(linear(made, self.common_output), wanted)
        return smooth_l1_loss(made, text.final[start + 1 : -1]) + 0.1 * missed

    def save(self, folder: Path) -> None:
        super().save(folder)
        tensors = self.state_dict() | {"embed_tokens.weight": self.embedding}
        torch.save(tensors, folder / "pytorch_model.bin")


class Eagle3(_Autoregressive):
    def __init__(self, target: Any, common: Tensor) -> None:
        super().__init__(target, common)
        hidden = self.config.hidden_size
        self.fc, self.midlayer = nn.Linear(3 * hidden, hidden, bias=False), _Layer(self.config, 2)
        self.norm, self.lm_head = _norm(self.config), nn.Linear(hidden, len(common), bias=False)
        self.lm_head.weight.data = self.common_output.clone()
        self.fc.weight.data /= 10  # The target's residual stream is large.
        for name in ("input_layernorm", "hidden_norm"):
            self.midlayer.add_module(name, _norm(self.config))

    def forward(self, embedded: Tensor, states: Tensor) -> Any:
        layer: Any = self.midlayer
        normed = layer.input_layernorm(embedded), layer.hidden_norm(states)
        return layer(torch.cat(normed, dim=1), states)

    def states(self, text: Text) -> Any:
        return self.fc(text.tapped)

    def choose(self, state: Tensor) -> int:
        return int(self.common[self.lm_head(self.norm(state)).argmax()])

    def loss(self, text: Text) -> Tensor:
        start = text.prompt_length - 2
        made = self(self.embedding[text.tokens[1:-1]], self.states(text)[:-2])[start:]
        return cross_entropy(self.lm_head(self.norm(made)), self.place[text.tokens[start + 2 :]])

    def save(self, folder: Path) -> None:
        super().save(folder)
        maps = {"d2t": self.common - torch.arange(len(self.common)), "t2d": self.place >= 0}
        save_file(self.state_dict() | maps, folder / "model.safetensors")


HEADS: dict[str, type[Head]] = {"EAGLE": Eagle, "EAGLE3": Eagle3, "MEDUSA": Medusa}
