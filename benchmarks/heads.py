"""Trains small draft heads, and compares their acceptance offline and in a split server.

    python -m benchmarks.heads FOLDER [--model NAME] [--epochs N]

A head that is wired wrongly still gives the right text, so only this comparison shows the wiring.
The heads learn from a few minutes of the model's own replies, and are too weak for real use.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.head_models import HEADS, NUM_DRAFT_TOKENS, Head, Text
from splitserve import Client
from tests.support.servers import Server

PROMPT_TEMPLATES = (
    "Explain {} to a child.", "Write a short paragraph about {}.", "Why do people care about {}?",
    "List some facts about {}.", "Tell me a story about {}.", "How would you study {}?",
)  # fmt: skip
TOPICS = (
    "rain", "volcanoes", "bread", "railways", "bees", "music", "chess", "rivers", "sleep", "money",
    "glass", "forests", "maps", "tides", "clocks", "bridges", "cats", "libraries", "farming",
    "electricity", "comets", "painting", "football", "medicine",
)  # fmt: skip
NUM_HELD_OUT = 12
NUM_REPLY_TOKENS = 80


@torch.no_grad()
def continued(target: Any, prompts: list[list[int]], count: int) -> list[Text]:
    """Continue each prompt greedily by `count` tokens, past any end token."""
    max_length = max(map(len, prompts))
    input_ids = torch.zeros(len(prompts), max_length, dtype=torch.long)
    attention_mask = torch.zeros_like(input_ids)
    for row, prompt in enumerate(prompts):  # Prompts are padded on the left.
        input_ids[row, -len(prompt) :] = torch.tensor(prompt)
        attention_mask[row, -len(prompt) :] = 1
    outputs = target.generate(
        input_ids,
        attention_mask=attention_mask,
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=None,
        pad_token_id=0,
    )
    num_layers = target.config.num_hidden_layers
    tapped_layers = (2, num_layers // 2, num_layers - 3)
    texts = []
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = output[max_length - len(prompt) :]
        states = target.model(tokens[None], output_hidden_states=True).hidden_states
        tapped = torch.cat([states[layer][0] for layer in tapped_layers], dim=1)
        text = Text(tokens=tokens, prompt_length=len(prompt), final=states[-1][0], tapped=tapped)
        texts.append(text)
    return texts


def train(kind: type[Head], target: Any, texts: list[Text], epochs: int) -> Head:
    """Train a new head of this kind to predict the target's texts."""
    torch.manual_seed(0)
    seen_tokens = torch.cat([text.tokens for text in texts]).unique()
    head = kind(target, seen_tokens)
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    num_steps = epochs * len(texts)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-3, total_steps=num_steps)
    for epoch in range(epochs):
        for text in random.Random(epoch).sample(texts, len(texts)):
            optimizer.zero_grad()
            head.loss(text).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            schedule.step()
    for parameter in head.parameters():  # Round the weights as the server will.
        parameter.data = parameter.data.bfloat16().float()
    return head


@torch.no_grad()
def offline(head: Head, texts: list[Text]) -> tuple[int, int]:
    """Replay speculative decoding of the texts in torch. Return the tokens accepted and drafted."""
    num_accepted = 0
    num_drafted = 0
    for text in texts:
        length = text.prompt_length
        while length < len(text.tokens) - 1:
            num_tokens = min(NUM_DRAFT_TOKENS, len(text.tokens) - length - 1)
            draft = head.draft(text, length, num_tokens)
            num_correct = _common_prefix_length(draft, text.tokens[length:].tolist())
            num_accepted += num_correct
            num_drafted += len(draft)
            length += num_correct + 1  # The target adds a token of its own.
    return num_accepted, num_drafted


def _common_prefix_length(draft: list[int], actual: list[int]) -> int:
    for index, token in enumerate(draft):
        if token != actual[index]:
            return index
    return len(draft)


def server_flags(algorithm: str, folder: Path) -> list[str]:
    """Return the flags with which a server drafts just as `offline` does."""
    return [
        f"--speculative-algorithm={algorithm}",
        f"--speculative-draft-model-path={folder}",
        f"--speculative-num-steps={NUM_DRAFT_TOKENS}",
        "--disable-adaptive-speculation",
        "--kv-cache-dtype=float32",  # So that its replies are the very texts of the evaluation.
    ]


def served(client: Client, texts: list[Text]) -> tuple[int, int]:
    """Have a server generate the texts. Return the tokens that it accepted and drafted."""
    num_accepted = 0
    num_drafted = 0
    for index, text in enumerate(texts):
        completion = client.generate(
            text.tokens[: text.prompt_length].tolist(),
            max_tokens=len(text.tokens) - text.prompt_length,
            temperature=0,
            ignore_eos=True,
            cache_salt=str(index),  # So that its pages come from the prefill worker.
        )
        num_accepted += completion.finish.trace.accepted
        num_drafted += completion.finish.trace.drafted
    return num_accepted, num_drafted


def main() -> None:
    """Train each kind of head, and print its acceptance on texts that it has not seen."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the heads are saved")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    target = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    chats = [
        [{"role": "user", "content": template.format(topic)}]
        for topic in TOPICS
        for template in PROMPT_TEMPLATES
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    texts = continued(target, prompts, NUM_REPLY_TOKENS)
    training_texts = texts[:-NUM_HELD_OUT]
    held_out = texts[-NUM_HELD_OUT:]
    for algorithm, kind in HEADS.items():
        head = train(kind, target, training_texts, epochs=args.epochs)
        folder = args.folder / algorithm.lower()
        folder.mkdir(parents=True, exist_ok=True)
        head.save(folder)
        results = {"offline": offline(head, held_out)}
        with Server(args.model, *server_flags(algorithm, folder)) as server:
            results["served"] = served(server.client, held_out)
        summaries = [
            f"{name}: {num_accepted} of {num_drafted} accepted"
            for name, (num_accepted, num_drafted) in results.items()
        ]
        print(algorithm, *summaries)


if __name__ == "__main__":
    main()
