"""Trains small drafting heads, and compares their acceptance offline and in a split server.

    python -m benchmarks.heads FOLDER [--model NAME] [--epochs N]

A head that is wired wrongly still gives the right text, so only this comparison shows the wiring.
The heads learn from a few minutes of the model's own replies, and are too weak for real use.
"""

import argparse
import itertools
import random
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.head_models import DEPTH, HEADS, Head, Text
from splitserve import Client
from tests.support.servers import Server

ASKS = (
    "Explain {} to a child.", "Write a short paragraph about {}.", "Why do people care about {}?",
    "List some facts about {}.", "Tell me a story about {}.", "How would you study {}?",
)  # fmt: skip
TOPICS = (
    "rain", "volcanoes", "bread", "railways", "bees", "music", "chess", "rivers", "sleep", "money",
    "glass", "forests", "maps", "tides", "clocks", "bridges", "cats", "libraries", "farming",
    "electricity", "comets", "painting", "football", "medicine",
)  # fmt: skip
HELD_OUT, TOKENS = 12, 80


@torch.no_grad()
def continued(target: Any, prompts: list[list[int]], count: int) -> list[Text]:
    """Greedily, and past any end token."""
    longest, layers = max(map(len, prompts)), target.config.num_hidden_layers
    ids = torch.tensor([[0] * (longest - len(own)) + own for own in prompts])
    mask = torch.tensor([[0] * (longest - len(own)) + [1] * len(own) for own in prompts])
    how = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    texts = []
    for prompt, row in zip(prompts, target.generate(ids, attention_mask=mask, **how), strict=True):
        tokens = row[longest - len(prompt) :]
        states = target.model(tokens[None], output_hidden_states=True).hidden_states
        tapped = torch.cat([states[n][0] for n in (2, layers // 2, layers - 3)], dim=1)
        texts.append(Text(tokens, len(prompt), states[-1][0], tapped))
    return texts


def train(kind: type[Head], target: Any, texts: list[Text], epochs: int) -> Head:
    torch.manual_seed(0)
    head = kind(target, torch.cat([text.tokens for text in texts]).unique())
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, epochs * len(texts))
    for epoch in range(epochs):
        for text in random.Random(epoch).sample(texts, len(texts)):
            optimizer.zero_grad()
            head.loss(text).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            schedule.step()
    for parameter in head.parameters():  # As the server will read them.
        parameter.data = parameter.data.bfloat16().float()
    return head


@torch.no_grad()
def offline(head: Head, texts: list[Text]) -> tuple[int, int]:
    """The tokens accepted, and those drafted."""
    accepted = drafted = 0
    for text in texts:
        length = text.prompt_length
        while length < len(text.tokens) - 1:
            draft = head.draft(text, length, min(DEPTH, len(text.tokens) - length - 1))
            pairs = zip(draft, text.tokens[length:].tolist(), strict=False)
            right = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            accepted, drafted, length = accepted + right, drafted + len(draft), length + right + 1
    return accepted, drafted


def server_flags(algorithm: str, folder: Path) -> list[str]:
    return [
        f"--speculative-algorithm={algorithm}",
        f"--speculative-draft-model-path={folder}",
        f"--speculative-num-steps={DEPTH}",
        "--disable-adaptive-speculation",
        "--kv-cache-dtype=float32",  # So that its replies are the very texts of the evaluation.
    ]


def served(client: Client, texts: list[Text]) -> tuple[int, int]:
    traces = [
        client.generate(
            text.tokens[: text.prompt_length].tolist(),
            max_tokens=len(text.tokens) - text.prompt_length,
            temperature=0,
            ignore_eos=True,
            cache_salt=str(index),  # So that its pages come from the prefill worker.
        ).finish.trace
        for index, text in enumerate(texts)
    ]
    return sum(each.accepted for each in traces), sum(each.drafted for each in traces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the heads are saved")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    target = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    chats = [[{"role": "user", "content": ask.format(t)}] for t in TOPICS for ask in ASKS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    texts = continued(target, prompts, TOKENS)
    seen, unseen = texts[:-HELD_OUT], texts[-HELD_OUT:]
    for algorithm, kind in HEADS.items():
        head, folder = train(kind, target, seen, args.epochs), args.folder / algorithm.lower()
        folder.mkdir(parents=True, exist_ok=True)
        head.save(folder)
        with Server(args.model, *server_flags(algorithm, folder)) as server:
            results = {"offline": offline(head, unseen), "served": served(server.client, unseen)}
        print(algorithm, *(f"{name}: {a} of {d} accepted" for name, (a, d) in results.items()))


if __name__ == "__main__":
    main()
