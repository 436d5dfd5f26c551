"""Defines the settings in a decoder's host.json."""

from typing import Literal

from pydantic import BaseModel, PositiveInt

from edgekiln.config.generation import Ban
from edgekiln.host.files import AnyHostFile


class ScoreRules(BaseModel):
    """Holds the settings of a generation config that change greedy decoding, under transformers' names for them."""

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


class Beams(BaseModel):
    """Holds the settings of a generation config for beam search, with transformers' defaults."""

    num_beams: PositiveInt = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False


class Sampling(BaseModel):
    """Holds the settings of a generation config for drawing tokens, with transformers' defaults."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0


class DecoderFile(AnyHostFile):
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
    sampling: Sampling = Sampling()
    beams: Beams = Beams()
    special_tokens: dict[str, str] = {}  # For CHAT_TEMPLATE.
    rolling_slots: int | None = None  # See RollingCache.
    resumes: bool = True  # If not, only a prompt's first piece has several tokens.
    splits_special_tokens: bool = False
    # The chat template writes the date, so it is rendered for each text, and `prefix` goes inside the message.
    is_dated: bool = False
    unplaced_id: int | None = None  # Its position is zeros.
