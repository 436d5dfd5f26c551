"""Implements task `code-predictor`: the per-frame model of codec text-to-speech, in the layout of Qwen3-TTS."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from edgekiln.errors import KilnError, first_line
from edgekiln.host.files import EMBEDDINGS, HOST_FILE
from edgekiln.host.generation.decoding import Advance
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.tasks.code_predictor import HEADS
from edgekiln.host.vectors import Input
from edgekiln.tasks import stock
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.generation.generative import Case, Generative, answer_of
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.rows import check_size
from edgekiln.tasks.span import Span
from edgekiln.tasks.stock import decoder as stock_decoder
from edgekiln.tasks.task import Sizes

_TIE = 0.01  # Of the scores' spread. The runner adds up in another order than numpy.


class Predictor(nn.Module):
    """Its tensors have the names that the published checkpoint has under `talker.code_predictor`."""

    def __init__(self, config: Any, codebooks: int, talker_width: int) -> None:
        super().__init__()
        self.model = stock.build(transformers.Qwen3Model, config)
        del self.model.embed_tokens
        width, codes = config.hidden_size, config.vocab_size
        with no_init_weights():
            self.model.codec_embedding = nn.ModuleList(nn.Embedding(codes, talker_width) for _ in range(codebooks))
            self.lm_head = nn.ModuleList(nn.Linear(width, codes, bias=False) for _ in range(codebooks))
            self.small_to_mtp_projection = nn.Identity() if talker_width == width else nn.Linear(talker_width, width)

    def forward(self, x: Tensor, **given: Any) -> Tensor:
        return self.model(inputs_embeds=self.small_to_mtp_projection(x), **given).last_hidden_state


class CodePredictor(Generative):
    output = "hidden"

    def build(self) -> nn.Module:
        return Predictor(*self._shape).eval()

    def resize(self, sizes: Sizes) -> None:
        """A frame has a fixed number of positions: two inputs, and all codes but the last."""
        super().resize(Sizes(cache=self._codebooks + 1))

    def samples(self, path: Path) -> list[Sample]:
        return read_frames(path, self._shape[2])

    def own_samples(self, span: Span, folder: Path) -> list[Sample]:
        return [Sample(folder, 1, "", values=np.random.default_rng(0).standard_normal((2, self._shape[2]), np.float32))]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        np.save(folder / "frame.npy", np.random.default_rng(0).standard_normal((2, host.width), np.float32))
        return {"noise": Input(file="frame.npy")}

    def logits(self, model: Any, prompt: np.ndarray, tokens: Sequence[int]) -> Tensor:
        embedded = [table.weight[code] for table, code in zip(model.model.codec_embedding, tokens, strict=False)]
        hidden = model(torch.stack([*torch.from_numpy(prompt), *embedded])[None], use_cache=False)[0, 1:]
        return torch.stack([head(row) for head, row in zip(model.lm_head, hidden, strict=False)])

    def advance(self, model: Any, prompt: np.ndarray) -> Advance:
        cache = transformers.DynamicCache(config=self._shape[0])

        def advance(codes: Sequence[int]) -> np.ndarray:
            x = (
                model.model.codec_embedding[len(codes) - 1].weight[codes[-1]][None]
                if codes
                else torch.from_numpy(prompt)
            )
            return model.lm_head[len(codes)](model(x[None], cache=cache, use_cache=True)[0, -1]).numpy()

        return advance

    def positions(self, model: Any, count: int) -> dict[str, Tensor]:
        cos, sin = model.model.rotary_emb(torch.zeros(1), torch.arange(count)[None])
        return {"cos": cos[0], "sin": sin[0]}

    def decoder_inputs(self, model: nn.Module, length: int) -> dict[str, Tensor]:
        config, _, width = self._shape
        cache = (config.num_hidden_layers, config.num_key_value_heads, self.sizes.cache, config.head_dim)
        return {"x": torch.zeros(1, length, width), "keys": torch.zeros(cache)}

    def step(self, model: nn.Module, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor, **more: Tensor) -> Any:
        cache = stock_decoder.given_cache(keys, values)
        with stock_decoder.positions_given(model, more):
            hidden = model(x, attention_mask=mask, cache=cache, use_cache=True)
        return hidden, *stock_decoder.new_entries(cache)

    def case(self, sample: Sample, lengths: Sequence[int]) -> Case:
        return Case(f"frame {sample.line}", "L1", sample.values, self._codebooks, sample=sample)

    def edges(self, cases: Sequence[Case], lengths: Sequence[int]) -> Iterator[Case]:
        """Every frame fills the cache. These reach the first and the last row of each table."""
        for name, code, case in (("first", 0, cases[0]), ("last", self._shape[0].vocab_size - 1, cases[-1])):
            yield Case(f"the {name} codes", "L1", case.prompt, tokens=[code] * self._codebooks, golden=not code)

    def _hosts_answer(self, case: Case, host: Any) -> Answer:
        """Scores come from the host and codes from the C++ runner. Only fp32's gate would notice wrong codes."""
        own = host.decode(case.prompt, case.limit)
        answer = answer_of(case, host, case.prompt, own)
        for index, (code, led, scores) in enumerate(zip(own.tokens, case.tokens or (), answer.values, strict=False)):
            if scores[code] < scores.max() - _TIE * scores.std():
                raise KilnError(f"code {index} is {code}, where the artifact's scores give {scores.argmax()}")
            if code != led:  # The later scores are for other codes.
                break
        return answer

    def text_of(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))

    def write_decoder_files(self, folder: Path, model: Any, dtype: str, positions: list[str]) -> None:
        """Writes the tables in fp32 whatever the recipe, which is what the C++ runner reads."""
        for name, modules in ((HEADS, model.lm_head), (EMBEDDINGS, model.model.codec_embedding)):
            np.save(folder / name, np.stack([module.weight.numpy() for module in modules]))
        DecoderFile(host="code-predictor", positions=positions).save(folder / HOST_FILE)

    @property
    def _codebooks(self) -> int:
        return self._shape[1]

    @cached_property
    def _shape(self) -> tuple[Any, int, int]:
        """The config is the whole model's, the talker's, or the predictor's own."""
        path = self.source / "config.json"
        try:
            whole = json.loads(path.read_bytes())
            talker = whole.get("talker_config", whole)
            own = talker.get("code_predictor_config", talker)
            known = {key: own[key] for key in own if key in _KEYS}
            return transformers.Qwen3Config(**known), own["num_code_groups"] - 1, talker["hidden_size"]
        except (OSError, ValueError, KeyError) as error:
            raise KilnError(
                f"{path}: is not a code predictor's config ({first_line(error)}). It needs `num_code_groups` and "
                "the sizes of a Qwen3 model, at its top or under `talker_config.code_predictor_config`."
            ) from error


_KEYS = frozenset(
    {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"}
    | {"num_key_value_heads", "hidden_act", "rms_norm_eps", "attention_bias", "rope_theta", "rope_scaling"}
    | {"rope_parameters", "max_position_embeddings"}
    | {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"}
)


def read_frames(path: Path, width: int) -> list[Sample]:
    """Reads a .npy file of [frames, 2, width]: each frame's hidden state and its first code's embedding."""
    fix = f"Save a float array of [frames, 2, {width}] with numpy.save."
    check_size(path)
    try:
        frames = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise KilnError(f"{path}: is not a .npy file. {fix}") from error
    if not isinstance(frames, np.ndarray) or frames.shape[1:] != (2, width) or frames.dtype.kind != "f":
        raise KilnError(f"{path}: does not hold frames of this model. {fix}")
    if not np.isfinite(frames).all():
        raise KilnError(f"{path}: holds NaN or infinity. Remove those frames.")
    return [Sample(path, index, "", values=frame.astype(np.float32)) for index, frame in enumerate(frames, 1)]
