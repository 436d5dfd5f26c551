"""Trains model.py to write English words as kanji, in reverse order. The word list is model-written."""

import json
import random
import sys
from pathlib import Path

import torch
from model import END, START, Translator
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from transformers import ModernBertConfig, PreTrainedTokenizerFast

WORDS = "one two three four five six seven eight nine ten sun moon tree river mountain fire water rain stone flower"
KANJI = dict(zip(WORDS.split(), "一二三四五六七八九十日月木川山火水雨石花", strict=True))
SPECIALS = {"[PAD]": 0, "[CLS]": 1, "[SEP]": 2, "[UNK]": 3}
BATCH = 32


def write_source() -> tuple[ModernBertConfig, PreTrainedTokenizerFast]:
    """The encoder's config and the input's tokenizer."""
    ids = SPECIALS | {word: index for index, word in enumerate(KANJI, len(SPECIALS))}
    backend = Tokenizer(models.WordLevel(ids, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 1), ("[SEP]", 2)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    specials = {"pad_token_id": 0, "bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
    config = ModernBertConfig(
        vocab_size=len(ids), max_position_embeddings=64, initializer_range=0.1, **sizes, **specials
    )
    config.save_pretrained("source")
    tokenizer.save_pretrained("source")
    return config, tokenizer


def draw(taken: set[str]) -> tuple[str, str]:
    """A pair whose input is not in `taken`."""
    while (text := " ".join(random.choices(list(KANJI), k=random.randint(2, 8)))) in taken:
        pass
    return text, "".join(KANJI[word] for word in reversed(text.split()))


def write_samples() -> set[str]:
    held_out: set[str] = set()
    Path("data").mkdir(exist_ok=True)
    for split, count in (("calibration", 30), ("evaluation", 60)):
        with Path("data", f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for text, reference in (draw(held_out) for _ in range(count)):
                held_out.add(text)
                print(json.dumps({"text": text, "reference": reference}, ensure_ascii=False), file=file)
    return held_out


def train(steps: int) -> None:
    (config, tokenizer), held_out = write_source(), write_samples()
    model = Translator(config)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    Path("runs").mkdir(exist_ok=True)
    for step in range(1, steps + 1):
        texts, references = zip(*(draw(held_out) for _ in range(BATCH)), strict=True)
        source = tokenizer(list(texts), padding=True, return_tensors="pt")
        rows = [torch.tensor([START, *reference.encode(), END]) for reference in references]
        targets = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        logits = model(source.input_ids, source.attention_mask, targets[:, :-1])
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), targets[:, 1:], ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == steps:
            print(f"step {step}: loss {loss.item():.3f}")
            torch.save(model.state_dict(), f"runs/step_{step}.pt")


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    train(int(sys.argv[1]) if sys.argv[1:] else 1200)
