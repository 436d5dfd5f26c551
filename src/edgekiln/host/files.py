"""Defines the files that a host reads beside its artifact."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from edgekiln.config.choice import Choice
from edgekiln.config.generation import Ban
from edgekiln.documents import Document

HOST_FILE = "host.json"
TOKENIZER = "tokenizer.json"
EMBEDDINGS = "embeddings.npy"
HEADS = "heads.npy"
TOKENS = "tokens.txt"
POSITIONS = "positions.npy"
ROTARY = "rotary.npy"
READOUT = "readout.npy"
PROCESSOR = "processor"
CHAT_TEMPLATE = "chat_template.jinja"
OWN_HOST = "own_host.py"
MEL_FILTERS = "mel_filters.npy"
TYPES, POOLED = "token_type_ids", "pooling_mask"  # Inputs with a number for each token, which some encoders have.
DYNAMIC_NAMES = {"hidden": "last_hidden_state"}  # As other tools name the outputs of an ONNX file.

Scoring = Literal["softmax", "sigmoid", "none"]  # What turns a classifier's logits into its scores.
_IN_FORMAT_6 = frozenset({"scoring", "splits_special_tokens", "unplaced_id", "is_regression", "is_dated"})


class AnyHostFile(Document):
    FORMAT = 6  # A file is written in the lowest that has its fields, so that older hosts read it.

    host: str
    own_class: str | None = Field(default=None, exclude_if=lambda name: name is None)  # In OWN_HOST.

    def save(self, path: Path) -> None:
        if not _IN_FORMAT_6.isdisjoint(self.model_dump()):
            self.format_version = 6
        super().save(path)


class HostFile(AnyHostFile):
    """A text encoder's. Format 4 has `pairs` and `activation`, and format 6 the fields behind them."""

    output: str
    per_token: bool  # Whether the output has a row for each position.
    pad_id: int
    labels: list[str] | None
    truncation_side: Literal["left", "right"]
    max_tokens: int | None = Field(default=None, exclude_if=lambda limit: limit is None)  # Of a text, in any bucket.
    pairs: bool = Field(default=False, exclude_if=lambda given: not given)
    activation: Literal["Sigmoid", "Tanh"] | None = Field(default=None, exclude_if=lambda name: name is None)
    scoring: Scoring | None = Field(default=None, exclude_if=lambda name: name is None)
    splits_special_tokens: bool = Field(default=False, exclude_if=lambda given: not given)
    # The model gives this token no position wherever it stands, which a bucket's graph does only behind the text.
    unplaced_id: int | None = Field(default=None, exclude_if=lambda token: token is None)


class SentenceFile(HostFile):
    prompts: dict[str, str]
    default_prompt_name: str | None
    special_ids: list[int]  # One of these at a prompt's end is no part of it.


class ImageFile(AnyHostFile):
    """How a picture becomes the input: it is resized with Pillow, and its centre is cut out."""

    resize: int | tuple[int, int]  # The shorter side, or height and width.
    resample: int  # One of Pillow's filters.
    size: tuple[int, int]  # Of the input.
    rounds_crop: bool  # An odd margin is halved to the nearest even number, and not rounded down.
    output: str
    labels: list[str] | None = None
    is_regression: bool = Field(default=False, exclude_if=lambda given: not given)  # Format 6 has this.


class SpeechFile(AnyHostFile):
    features: Literal["fbank", "waveform"]
    sample_rate: int
    feature_dim: int  # Of fbank features.


class ScoreRules(BaseModel):
    """The settings of a generation config that change greedy decoding, under transformers' names for them."""

    sequence_bias: list[tuple[list[int], float]] = []
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] = []
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []


class Sampling(BaseModel):
    """The settings of a generation config for drawing tokens, with transformers' defaults."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0


class DecoderFile(AnyHostFile):
    """Format 2 has `score_rules`, `strip` and `clean_up`; 3 has `rolling_slots` and `resumes`; 6 those behind them.

    In format 5, the graph takes ids.
    """

    positions: list[str]  # Inputs that get a row for each token from {name}.npy.
    start_ids: list[int] = []  # Of an encoder-decoder.
    end_ids: list[int] = []
    bans: list[Ban] = []
    prefix: str = ""
    suffix: str = ""
    add_special_tokens: bool = True
    length_ratio: float = 2.0
    score_rules: ScoreRules = ScoreRules()
    strip: bool = False  # Whether the chat template trims a message.
    clean_up: list[tuple[str, str]] = []  # Replacements in the decoded text, in order.
    sampling: Sampling = Field(default=Sampling(), exclude_if=lambda given: given == Sampling())
    special_tokens: dict[str, str] = Field(default={}, exclude_if=lambda tokens: not tokens)  # For CHAT_TEMPLATE.
    rolling_slots: int | None = Field(default=None, exclude_if=lambda slots: slots is None)  # See RollingCache.
    resumes: bool = Field(default=True, exclude_if=bool)  # If not, only a prompt's first piece has several tokens.
    splits_special_tokens: bool = Field(default=False, exclude_if=lambda given: not given)
    # The chat template writes the date, so it is rendered for each text, and `prefix` goes inside the message.
    is_dated: bool = Field(default=False, exclude_if=lambda given: not given)
    unplaced_id: int | None = Field(default=None, exclude_if=lambda token: token is None)  # Its position is zeros.


class WhisperFile(DecoderFile):
    """`start_ids` is the first token alone."""

    languages: dict[str, int]  # Empty for a model of one language.
    tasks: dict[str, int]
    language: str | None  # None to detect it.
    task: str | None
    no_timestamps_id: int  # The timestamps follow it.
    max_initial_timestamp: int | None
    always_timestamps: bool
    max_length: int
    max_new_tokens: int | None
    positions_limit: int


class MelFile(AnyHostFile):
    sample_rate: int
    window: int  # This and the next are in samples.
    hop: int
    frames: int  # That the encoder takes.


class VisionFile(AnyHostFile):
    patch: int  # Pixels a side.
    merge: int  # So many patches a side become one token.
    positions: Literal["nearest", "bilinear"]  # How positions.npy is laid over an image's grid.


class ChoiceFile(AnyHostFile):
    choice: Choice
    image_id: int
    rotary_scale: float


class Growth(BaseModel):
    """An output's axis is `size` long from the input length `since` on, and `step` more for every `stride`."""

    axis: int
    size: int
    since: int
    stride: int
    step: int
    along: str = Field(default="length", exclude_if=lambda name: name == "length")  # The inputs' axis.

    def at(self, length: int) -> int:
        return self.size + self.step * ((length - self.since) // self.stride)


class TensorFile(AnyHostFile):
    """Format 3 has axes of other names than batch and length, and the last two fields."""

    inputs: dict[str, list[int | str]]
    mask: str | None  # The input that the host fills.
    outputs: dict[str, list[Growth]]
    length_unit: int = 1
    more_masks: list[str] = Field(default=[], exclude_if=lambda names: not names)
    pads: bool = Field(default=True, exclude_if=bool)  # If not, an input must have the sizes of a bucket.
