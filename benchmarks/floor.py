"""The least that a new checkpoint needs, in one process: the model reads the texts, and its weights go out in fp16.

Usage: floor.py SOURCE REVISION CHECKPOINT SAMPLES OUTPUT. It makes no package, and hashes and records nothing.
"""

import os
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.initialization import no_init_weights


@torch.no_grad()
def main(source: str, revision: str, checkpoint: str, samples: str, output: str) -> None:
    with no_init_weights():
        model = AutoModel.from_config(AutoConfig.from_pretrained(source, revision=revision))
    model.eval().load_state_dict(torch.load(checkpoint, mmap=True), assign=True)
    tokenizer = AutoTokenizer.from_pretrained(source, revision=revision)
    for text in Path(samples).read_text().splitlines():
        model(**tokenizer(text, return_tensors="pt"))
    with Path(output).open("wb") as file:
        for weight in model.parameters():
            file.write(weight.half().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # Unloading torch would add a second.
