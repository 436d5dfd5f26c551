"""Fine-tunes two LoRA span taggers, for dates and for amounts of money, on generated sentences."""

import random
import re
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from edgekiln.config.load import load_config

STEPS, SAVE_EVERY, BATCH = 120, 40, 16
MONTHS = ["January", "March", "April", "June", "August", "September", "November", "December"]
TEMPLATES = [
    "The invoice for {money} is due on {dates}.",
    "On {dates} we ordered {number} chairs for {money}.",
    "Room {number} is booked until {dates}.",
    "She paid {money} for {number} tickets.",
    "By {dates} the rent will have risen to {money}.",
    "Bus {number} stops outside the library.",
    "A refund of {money} was sent {dates}, with reference {number}.",
]

Spans = dict[str, list[tuple[int, int]]]


def example(draw: random.Random) -> tuple[str, Spans]:
    """One to three sentences, and the character spans of each kind in them."""
    text, spans = "", {"dates": [], "money": [], "number": []}
    template = " ".join(draw.choices(TEMPLATES, k=draw.randint(1, 3)))
    for index, piece in enumerate(re.split(r"[{}]", template)):
        if index % 2:
            day, month, amount = draw.randint(1, 28), draw.choice(MONTHS), draw.randint(2, 950)
            forms = {
                "dates": [f"{day} {month}", f"{month} {day}, {draw.randint(2020, 2035)}", "next Friday"],
                "money": [f"${amount}", f"{amount} euros", f"£{amount}.{draw.randint(10, 99)}"],
                "number": [str(draw.randint(2, 400))],
            }
            kind, piece = piece, draw.choice(forms[piece])
            spans[kind].append((len(text), len(text) + len(piece)))
        text += piece
    return text, spans


def encode(tokenizer: Any, examples: list[tuple[str, Spans]], kind: str) -> dict[str, torch.Tensor]:
    batch = tokenizer([text for text, _ in examples], padding=True, return_offsets_mapping=True, return_tensors="pt")
    starts, ends = batch.pop("offset_mapping").unbind(-1)
    labels = torch.zeros_like(starts)
    for row, (_, spans) in enumerate(examples):
        for start, end in spans[kind]:
            labels[row, (starts[row] > start) & (ends[row] <= end)] = 2
            labels[row, starts[row] == start] = 1
    return {**batch, "labels": labels.masked_fill(ends == 0, -100)}


def train(kind: str, source: str, revision: str, held_out: list[tuple[str, Spans]]) -> None:
    torch.manual_seed(0)
    draw, unseen = random.Random(kind), {text for text, _ in held_out}
    tokenizer = AutoTokenizer.from_pretrained(source, revision=revision)
    base = AutoModelForTokenClassification.from_pretrained(source, revision=revision, num_labels=3, use_kernels=False)
    lora = peft.LoraConfig(task_type="TOKEN_CLS", r=8, lora_alpha=16, target_modules=["query", "value"])
    model = peft.get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 3e-3)
    for step in range(1, STEPS + 1):
        examples = [drawn for drawn in (example(draw) for _ in range(BATCH)) if drawn[0] not in unseen]
        model(**encode(tokenizer, examples, kind)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            model.save_pretrained(f"runs/{kind}/step_{step}", save_embedding_layers=False)
    with torch.no_grad():
        batch = encode(tokenizer, held_out, kind)
        right = model.eval()(**batch).logits.argmax(-1) == batch["labels"]
    print(f"{kind}: {right[batch['labels'] >= 0].float().mean():.1%} of held-out tokens are labelled right")


def main() -> None:
    draw = random.Random(0)
    held_out = list(dict(example(draw) for _ in range(200)).items())[:120]
    Path("data").mkdir(exist_ok=True)
    for name, examples in (("calibration", held_out[:60]), ("evaluation", held_out[60:])):
        Path(f"data/{name}.txt").write_text("".join(f"{text}\n" for text, _ in examples), encoding="utf-8")
    for kind, model in load_config().models.items():
        train(kind, model.source, model.revision, held_out)


if __name__ == "__main__":
    main()
