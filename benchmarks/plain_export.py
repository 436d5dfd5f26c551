"""The plain route, as a one-off script would take it. It uses nothing of edgekiln.

Usage: plain_export.py SOURCE REVISION CHECKPOINT SAMPLES OUTPUT BUCKET...
"""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil import register_torch_op
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.initialization import no_init_weights


@register_torch_op(torch_alias=["int"], override=True)
def _int(context: Any, node: Any) -> None:
    """coremltools' own fails under numpy 2.4."""
    context.add(mb.const(val=int(np.asarray(context[node.inputs[0]].val).item()), name=node.name))


class ScaledNorm(nn.Module):
    def __init__(self, norm: nn.LayerNorm, absmax: float) -> None:
        super().__init__()
        self.norm, self.scale = norm, 2.0 ** math.ceil(math.log2(max(1, absmax / 128)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x / self.scale
        x = x - x.mean(-1, keepdim=True)
        return x * ((x * x).mean(-1, keepdim=True) + self.norm.eps / self.scale**2).rsqrt() * self.norm.weight


class Bucket(nn.Module):
    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.positions = model, torch.arange(length)[None]
        self.band = ((self.positions - self.positions.T).abs() > model.config.sliding_window) * -1e4

    def forward(self, x: torch.Tensor, kmask: torch.Tensor) -> torch.Tensor:
        masks = {"full_attention": kmask, "sliding_attention": kmask + self.band}
        return self.model(inputs_embeds=x, attention_mask=masks, position_ids=self.positions)[0]


def scale_norms(model: nn.Module, tokenizer: Any, texts: list[str]) -> None:
    norms = {name: module for name, module in model.named_modules() if isinstance(module, nn.LayerNorm)}
    seen: dict[nn.Module, list[float]] = {norm: [] for norm in norms.values()}
    hooks = [n.register_forward_pre_hook(lambda n, x: seen[n].append(float(x[0].abs().max()))) for n in seen]
    for text in texts:
        model(**tokenizer(text, return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    for name, norm in norms.items():
        model.set_submodule(name, ScaledNorm(norm, max(seen[norm])))


def convert(model: Any, length: int, path: Path) -> None:
    inputs = {"x": torch.zeros(1, length, model.config.hidden_size), "kmask": torch.zeros(1, 1, 1, length)}
    ct.convert(
        torch.jit.trace(Bucket(model, length).eval(), tuple(inputs.values()), check_trace=False),
        inputs=[ct.TensorType(name, value.shape, dtype=np.float16) for name, value in inputs.items()],
        outputs=[ct.TensorType("hidden", dtype=np.float16)],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    ).save(str(path))


@torch.no_grad()
def main(source: str, revision: str, checkpoint: str, samples: str, output: str, *buckets: str) -> None:
    with no_init_weights():
        model = AutoModel.from_config(
            AutoConfig.from_pretrained(source, revision=revision), attn_implementation="eager"
        )
    model.eval().load_state_dict(torch.load(checkpoint, mmap=True), assign=True)
    scale_norms(
        model,
        AutoTokenizer.from_pretrained(source, revision=revision),
        Path(samples).read_text().splitlines(),
    )
    functions = ct.utils.MultiFunctionDescriptor()
    with tempfile.TemporaryDirectory() as folder:
        for length in buckets:
            convert(model, int(length), Path(folder, f"{length}.mlpackage"))
            functions.add_function(f"{folder}/{length}.mlpackage", "main", f"L{length}")
        functions.default_function_name = f"L{buckets[0]}"
        ct.utils.save_multifunction(functions, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
