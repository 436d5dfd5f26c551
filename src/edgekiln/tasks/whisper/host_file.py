"""Turns Whisper's generation config into the host's settings."""

from typing import Any

from edgekiln.errors import KilnError, nearest
from edgekiln.host.tasks.whisper import WhisperFile
from edgekiln.tasks.generation.config import FILE, score_rules
from edgekiln.tasks.whisper.entry import Transcription

# With these, transformers decodes a window again, skips it, or feeds it the one before.
_NOT_APPLIED = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold", "condition_on_prev_tokens")


def choose_language(config: Any, given: Transcription) -> None:
    """Sets `language` and `task` on the config, by their short names. Older configs give them as forced tokens."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if not hasattr(config, "no_timestamps_token_id"):
        raise KilnError(f"{FILE}: lacks Whisper's token ids. Copy the one of the model that yours was trained from.")
    if found := [key for key in _NOT_APPLIED if getattr(config, key, None)]:
        raise KilnError(f"{FILE}: sets `{found[0]}`, which the host does not apply. Remove it.")
    language, task = given.language or getattr(config, "language", None), given.task or getattr(config, "task", None)
    if not (known := _languages(config)):
        if given.task == "translate" or given.language not in (None, "en"):
            raise KilnError("config.yaml: the model hears only English. Remove `generation.language` and `task`.")
        language = task = None
    elif not (language or task):
        forced = {token for _, token in getattr(config, "forced_decoder_ids", None) or ()}
        language, task = (next((n for n in ids if ids[n] in forced), None) for ids in (known, config.task_to_id))
    if language:
        language, task = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>")), task or "transcribe"
        if language not in known:
            raise KilnError(f"config.yaml: the model has no language '{language}'. {nearest(language, known)}")
    config.language, config.task = language, task


def host_file(config: Any, positions_limit: int) -> WhisperFile:
    ends = config.eos_token_id
    return WhisperFile(
        host="whisper",
        positions=["position"],
        start_ids=[config.decoder_start_token_id],
        end_ids=[ends] if isinstance(ends, int) else ends,
        score_rules=score_rules(config),
        languages=_languages(config),
        tasks=getattr(config, "task_to_id", None) or {},
        language=config.language,
        task=config.task,
        no_timestamps_id=config.no_timestamps_token_id,
        max_initial_timestamp=getattr(config, "max_initial_timestamp_index", None),
        always_timestamps=bool(getattr(config, "return_timestamps", False)),
        max_length=config.max_length or positions_limit,
        max_new_tokens=config.max_new_tokens,
        positions_limit=positions_limit,
    )


def _languages(config: Any) -> dict[str, int]:
    given = getattr(config, "lang_to_id", None) if getattr(config, "is_multilingual", True) else None
    return dict(sorted(((name.strip("<|>"), token) for name, token in (given or {}).items()), key=lambda x: x[1]))
