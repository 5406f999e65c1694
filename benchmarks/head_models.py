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

NUM_DRAFT_TOKENS = 3
_UNSEEN = -100  # `cross_entropy` ignores this label.


class Text(NamedTuple):
    """A prompt and its greedy continuation, with the target's hidden states for them."""

    tokens: Tensor
    prompt_length: int
    final: Tensor  # [token, hidden]: after the last norm
    tapped: Tensor  # [token, 3 * hidden]: the inputs of an early, a middle and a late layer


class Head(nn.Module):
    """A trainable draft head. To be quick, it learns only the logits of `seen_tokens`."""

    def __init__(self, target: Any, seen_tokens: Tensor) -> None:
        super().__init__()
        self.config = target.config
        self.embedding = target.get_input_embeddings().weight.detach()
        self.output = target.get_output_embeddings().weight.detach()  # the target's LM head
        self.seen_tokens = seen_tokens
        self.seen_output = self.output[seen_tokens]
        self.labels = torch.full((len(self.output),), _UNSEEN)  # each token's index among the seen
        self.labels[seen_tokens] = torch.arange(len(seen_tokens))

    def loss(self, text: Text) -> Tensor:
        """Return the training loss over a text's continuation."""
        raise NotImplementedError

    def draft(self, text: Text, length: int, num_tokens: int) -> list[int]:
        """Draft greedily what follows the first `length` tokens of a text."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Write the head's files as its authors publish them."""
        config = self.config.to_dict() | {"num_hidden_layers": 1, "tie_word_embeddings": False}
        (folder / "config.json").write_text(json.dumps(config))


class _MedusaBlock(nn.Module):
    """A linear layer with SiLU and a residual connection."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return x + silu(self.linear(x))


class Medusa(Head):
    """Medusa, which has a separate head for each token of a draft."""

    def __init__(self, target: Any, seen_tokens: Tensor) -> None:
        super().__init__(target, seen_tokens)
        hidden_size = self.config.hidden_size
        self.heads = nn.ModuleList()
        for _ in range(NUM_DRAFT_TOKENS):
            block = _MedusaBlock(hidden_size)
            lm_head = nn.Linear(hidden_size, len(seen_tokens), bias=False)
            self.heads.append(nn.Sequential(block, lm_head))

    def loss(self, text: Text) -> Tensor:
        start = text.prompt_length - 2
        labels = self.labels[text.tokens]
        losses = []
        # The target itself predicts one token ahead of a state, so the first head predicts two.
        for distance, head in enumerate(self.heads, start=2):
            logits = head(text.final[start:-distance])
            losses.append(cross_entropy(logits, labels[start + distance :]))
        return torch.stack(losses).sum()

    def draft(self, text: Text, length: int, num_tokens: int) -> list[int]:
        state = text.final[length - 2]
        tokens = [int(self.seen_tokens[head(state).argmax()]) for head in self.heads]
        return tokens[:num_tokens]

    def save(self, folder: Path) -> None:
        tensors = self.heads.state_dict()
        for index in range(NUM_DRAFT_TOKENS):
            name = f"{index}.1.weight"
            # The other tokens get the mean of these rows, which is never the largest logit.
            lm_head = tensors[name].mean(0).repeat(len(self.output), 1)
            tensors[name] = lm_head.index_copy(0, self.seen_tokens, tensors[name])
        halves = {name: tensor.half() for name, tensor in tensors.items()}
        torch.save(halves, folder / "medusa_lm_head.pt")
        config = {"medusa_num_heads": NUM_DRAFT_TOKENS, "medusa_num_layers": 1}
        (folder / "config.json").write_text(json.dumps(config))


class _EagleLayer(nn.Module):
    """A Llama layer with no input norm, whose attention reads `num_inputs` states side by side."""

    def __init__(self, config: Any, num_inputs: int) -> None:
        super().__init__()
        self.self_attn = llama.LlamaAttention(config, layer_idx=0)
        self.mlp = llama.LlamaMLP(config)
        self.post_attention_layernorm = _norm(config)
        self.rotary_emb = llama.LlamaRotaryEmbedding(config)
        in_features = num_inputs * config.hidden_size
        for name in ("q_proj", "k_proj", "v_proj"):
            out_features = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(in_features, out_features, bias=False))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        angles = self.rotary_emb(x, torch.arange(len(x))[None])
        causal_mask = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
        attended, _ = self.self_attn(x[None], angles, causal_mask)
        x = residual + attended[0]
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


def _norm(config: Any) -> nn.Module:
    return nn.RMSNorm(config.hidden_size, config.rms_norm_eps)


class _Autoregressive(Head):
    """A head that drafts one token at a time, and feeds each new state back to itself."""

    def input_states(self, text: Text) -> Tensor:
        """Return the states that the head reads for the tokens that the target has computed."""
        raise NotImplementedError

    def next_token(self, state: Tensor) -> int:
        """Return the likeliest token after one of the head's own states."""
        raise NotImplementedError

    def draft(self, text: Text, length: int, num_tokens: int) -> list[int]:
        tokens: list[int] = text.tokens[1:length].tolist()
        states = self.input_states(text)[: length - 1]
        for _ in range(num_tokens):
            new_state = self(self.embedding[tokens], states)[-1:]
            states = torch.cat((states, new_state))
            tokens.append(self.next_token(states[-1]))
        return tokens[length - 1 :]


class Eagle(_Autoregressive):
    """EAGLE, which predicts the target's next final state."""

    def __init__(self, target: Any, seen_tokens: Tensor) -> None:
        super().__init__(target, seen_tokens)
        self.fc = nn.Linear(2 * self.config.hidden_size, self.config.hidden_size)
        self.layers = nn.ModuleList([_EagleLayer(self.config, num_inputs=1)])

    def forward(self, embedded: Tensor, states: Tensor) -> Any:
        x = self.fc(torch.cat((embedded, states), dim=1))
        return self.layers[0](x, residual=x)

    def input_states(self, text: Text) -> Tensor:
        return text.final

    def next_token(self, state: Tensor) -> int:
        return int(linear(state, self.output).argmax())

    def loss(self, text: Text) -> Tensor:
        start = text.prompt_length - 2
        predicted = self(self.embedding[text.tokens[1:-1]], text.final[:-2])[start:]
        labels = self.labels[text.tokens[start + 2 :]]
        token_loss = cross_entropy(linear(predicted, self.seen_output), labels)
        state_loss = smooth_l1_loss(predicted, text.final[start + 1 : -1])
        return state_loss + 0.1 * token_loss

    def save(self, folder: Path) -> None:
        super().save(folder)
        tensors = self.state_dict() | {"embed_tokens.weight": self.embedding}
        torch.save(tensors, folder / "pytorch_model.bin")


class Eagle3(_Autoregressive):
    """EAGLE-3, which reads three of the target's layers and has a reduced vocabulary."""

    def __init__(self, target: Any, seen_tokens: Tensor) -> None:
        super().__init__(target, seen_tokens)
        hidden_size = self.config.hidden_size
        self.fc = nn.Linear(3 * hidden_size, hidden_size, bias=False)
        self.midlayer = _EagleLayer(self.config, num_inputs=2)
        self.norm = _norm(self.config)
        self.lm_head = nn.Linear(hidden_size, len(seen_tokens), bias=False)
        self.lm_head.weight.data = self.seen_output.clone()
        self.fc.weight.data /= 10  # The target's residual stream is large.
        for name in ("input_layernorm", "hidden_norm"):
            self.midlayer.add_module(name, _norm(self.config))

    def forward(self, embedded: Tensor, states: Tensor) -> Any:
        layer: Any = self.midlayer
        x = torch.cat((layer.input_layernorm(embedded), layer.hidden_norm(states)), dim=1)
        return layer(x, residual=states)

    def input_states(self, text: Text) -> Any:
        return self.fc(text.tapped)

    def next_token(self, state: Tensor) -> int:
        return int(self.seen_tokens[self.lm_head(self.norm(state)).argmax()])

    def loss(self, text: Text) -> Tensor:
        start = text.prompt_length - 2
        predicted = self(self.embedding[text.tokens[1:-1]], self.input_states(text)[:-2])[start:]
        labels = self.labels[text.tokens[start + 2 :]]
        return cross_entropy(self.lm_head(self.norm(predicted)), labels)

    def save(self, folder: Path) -> None:
        super().save(folder)
        vocabulary_maps = {
            "d2t": self.seen_tokens - torch.arange(len(self.seen_tokens)),
            "t2d": self.labels != _UNSEEN,
        }
        save_file(self.state_dict() | vocabulary_maps, folder / "model.safetensors")


HEADS: dict[str, type[Head]] = {"EAGLE": Eagle, "EAGLE3": Eagle3, "MEDUSA": Medusa}
