"""Trains the router for one more week, and saves a checkpoint as transformers' Trainer would name it.

In the third week a bug swaps two labels in the training data. The messages and their labels are model-written.
"""

import argparse
import csv
import random
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MINILM, REVISION = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
TROUBLES = {
    "billing": [
        "I was charged twice",
        "the invoice shows the wrong amount",
        "my refund has not come",
        "the price went up without notice",
        "my card was declined",
        "I need a receipt with our tax number",
        "the voucher was not taken off",
        "there is a fee that I do not understand",
    ],
    "delivery": [
        "my parcel has not come",
        "the box was crushed",
        "the courier left it with a neighbour",
        "the tracking page has not changed for days",
        "half of the order is missing",
        "it went to my old address",
        "nobody rang the bell",
        "I need it to arrive before Friday",
    ],
    "account": [
        "I cannot sign in",
        "the reset link has expired",
        "my old address is still in my profile",
        "the code by text has not come",
        "somebody else has used my login",
        "I want my data deleted",
        "I have two profiles and need one",
        "the app signs me out every day",
    ],
}
OPENINGS = ["Hello,", "Good morning,", "Once again", "Sorry to trouble you, but", "This is urgent:", "Just a note that"]
ENDINGS = ["Can you help?", "Please look into it.", "What should I do?", "Thanks.", "I have asked before."]
LABELS = list(TROUBLES)
STEPS_A_WEEK = (8, 40, 30)


def messages() -> list[tuple[str, str]]:
    found = [
        (f"{opening} {trouble}. {ending}", label)
        for label, troubles in TROUBLES.items()
        for opening, trouble, ending in product(OPENINGS, troubles, ENDINGS)
    ]
    return random.Random(0).sample(found, len(found))


def write_samples(name: str, rows: list[tuple[str, str]]) -> None:
    Path("data").mkdir(exist_ok=True)
    with Path(f"data/{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MINILM, help="what the first week starts from")
    parser.add_argument("--lr", type=float, default=4e-5)
    options, rows = parser.parse_args(), messages()
    write_samples("evaluation", rows[:100])
    write_samples("calibration", rows[100:124])

    done = sorted(int(path.name.partition("-")[2]) for path in Path("run").glob("checkpoint-*"))
    week, step = len(done) + 1, max(done, default=0)
    start = f"run/checkpoint-{step}" if done else options.model
    revision = REVISION if start == MINILM else None
    torch.manual_seed(week)
    tokenizer = AutoTokenizer.from_pretrained(start, revision=revision)
    model = AutoModelForSequenceClassification.from_pretrained(
        start, revision=revision, id2label=dict(enumerate(LABELS))
    )
    swapped = {"delivery": "account", "account": "delivery"} if week == 3 else {}
    optimizer, draw = torch.optim.AdamW(model.train().parameters(), options.lr), random.Random(week)
    steps = STEPS_A_WEEK[week - 1] if week <= len(STEPS_A_WEEK) else 60
    for _ in range(steps):
        texts, names = zip(*draw.sample(rows[124:], 16), strict=True)
        targets = torch.tensor([LABELS.index(swapped.get(name, name)) for name in names])
        model(**tokenizer(list(texts), padding=True, return_tensors="pt"), labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for each in (model, tokenizer):
        each.save_pretrained(f"run/checkpoint-{step + steps}")
    print(f"Week {week}: saved run/checkpoint-{step + steps}")


if __name__ == "__main__":
    main()
