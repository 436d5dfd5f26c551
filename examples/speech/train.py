"""Synthesizes spoken commands with flite, and trains model.py on them. The sentence templates are model-written."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from model import TOKENS, Recogniser
from torch import nn

from edgekiln.host.audio import fbank, read_audio
from edgekiln.host.tokens import write_tokens

TEMPLATES = {
    "{} the {} in the {}": [
        "open, close, clean, check, lock, paint, move, find",
        "window, door, drawer, cupboard, small box, green basket, old radio, heavy table",
        "kitchen, garden, office, garage, bedroom, hall",
    ],
    "{} for {} {}": [
        "set a timer, pause the music, keep the light on, wait, heat the water, run the fan",
        "two, three, four, five, six, seven, eight, nine, ten, twelve, twenty, forty",
        "seconds, minutes, hours",
    ],
    "{} {} {}": [
        "remind me to buy, please order, we need, do not forget, ask for",
        "milk, fresh bread, apples, coffee, paper, soap, yellow flowers, orange juice",
        "today, tomorrow, on monday, next week, this evening, before lunch",
    ],
}
VOICES = ["slt", "rms", "awb", "kal16"]
COUNTS = {"calibration": 30, "evaluation": 50, "training": 500}  # No sentence is in two of them.
STEPS, BATCH = 900, 16


def synthesize() -> list[tuple[Path, str]]:
    """Writes the clips and their manifests, and gives the training clips."""
    sentences = [
        template.format(*words)
        for template, slots in TEMPLATES.items()
        for words in itertools.product(*(slot.split(", ") for slot in slots))
    ]
    random.shuffle(sentences)
    for split, count in COUNTS.items():
        Path("data", split).mkdir(parents=True, exist_ok=True)
        clips = [(Path("data", split, f"{index}.wav"), sentences.pop()) for index in range(count)]
        commands = [["flite", "-voice", random.choice(VOICES), "-t", text, "-o", path] for path, text in clips]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(subprocess.check_call, commands))
        rows = [json.dumps({"audio": f"{split}/{path.name}", "text": text}) for path, text in clips]
        Path("data", f"{split}.jsonl").write_text("\n".join(rows) + "\n")
    write_tokens(Path("data/tokens.txt"), TOKENS)
    return clips


def train(clips: list[tuple[Path, str]]) -> None:
    examples = [
        (torch.from_numpy(fbank(read_audio(path))), torch.tensor([TOKENS.index(letter) for letter in text]))
        for path, text in clips
    ]
    model = Recogniser()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=STEPS, pct_start=0.15)
    Path("runs").mkdir(exist_ok=True)
    for step in range(1, STEPS + 1):
        features, targets = zip(*random.sample(examples, BATCH), strict=True)
        x = nn.utils.rnn.pad_sequence(features, batch_first=True, padding_value=-16.0)
        noise = torch.randn(BATCH, 1, 1) + 0.5 * torch.randn_like(x)  # Another volume, and a rougher spectrum.
        scores, lengths = model(x + noise, torch.tensor([len(each) for each in features]))
        target_lengths = torch.tensor([len(target) for target in targets])
        loss = nn.functional.ctc_loss(scores.transpose(0, 1), torch.cat(targets), lengths, target_lengths)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
            torch.save({"model": model.state_dict(), "step": step}, f"runs/step_{step}.pt")


if __name__ == "__main__":
    if shutil.which("flite") is None:
        sys.exit("flite is not installed. On Debian: apt install flite. On macOS: brew install flite.")
    random.seed(0)
    torch.manual_seed(0)
    train(synthesize())
