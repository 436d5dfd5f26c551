"""Gives a tokenizer in the form that a host runs, which is that of the `tokenizers` library."""

import re
import string
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from edgekiln.host.text.tokenizing import open_tokenizer

_NEVER = -1e4  # The score of a piece that only the output's language has.


def is_portable(tokenizer: Any) -> bool:
    return any(hasattr(tokenizer, name) for name in ("backend_tokenizer", "spm_source", "canonicalize_text"))


def portable(tokenizer: Any, *, of_output: bool = False) -> Tokenizer:
    """Copies a tokenizer so that it neither pads nor truncates."""
    if hasattr(tokenizer, "canonicalize_text"):
        return _from_siglip(tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        return _from_marian(tokenizer, of_output and tokenizer.separate_vocabs)
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    return backend


def as_the_host_opens_it(tokenizer: Any) -> Tokenizer:
    return open_tokenizer(portable(tokenizer).to_str(), splits_special_tokens=tokenizer.split_special_tokens)


def is_in_alphabet(tokenizer: Any, text: str) -> bool:
    """Marian looks a run of characters that its source language lacks up as a whole, which no host can follow."""
    splitter = getattr(tokenizer, "spm_source", None)
    return splitter is None or splitter.unk_id() not in splitter.encode(text)


def _from_marian(tokenizer: Any, of_output: bool) -> Tokenizer:
    """Marian splits by a SentencePiece model and takes the ids from a file. transformers has no converter for that."""
    from transformers.convert_slow_tokenizer import import_protobuf

    splitter, ids = (
        (tokenizer.spm_target, tokenizer.target_encoder) if of_output else (tokenizer.spm_source, tokenizer.encoder)
    )
    proto = import_protobuf().ModelProto.FromString(splitter.serialized_model_proto())
    scores = {piece.piece: piece.score for piece in proto.pieces}
    pieces = [(piece, scores.get(piece, _NEVER)) for piece in sorted(ids, key=ids.get)]
    backend, end = Tokenizer(models.Unigram(pieces, ids[tokenizer.unk_token])), tokenizer.eos_token
    table = proto.normalizer_spec.precompiled_charsmap
    spaces = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence([normalizers.Precompiled(table), *spaces] if table else spaces)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, ids[end])])
    backend.add_special_tokens(tokenizer.all_special_tokens)
    backend.add_tokens([AddedToken(code, normalized=False) for code in tokenizer.supported_language_codes])
    return backend


def _from_siglip(tokenizer: Any) -> Tokenizer:
    """SigLIP drops punctuation and case in Python, and then splits by a SentencePiece model."""
    from transformers.convert_slow_tokenizer import import_protobuf

    proto = import_protobuf().ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    backend = Tokenizer(models.Unigram(pieces, tokenizer.unk_token_id, proto.trainer_spec.byte_fallback))
    table, end, marks = proto.normalizer_spec.precompiled_charsmap, tokenizer.eos_token, re.escape(string.punctuation)
    backend.normalizer = normalizers.Sequence(
        [
            *[normalizers.Lowercase()] * tokenizer.do_lower_case,
            # A first word counts as such only if something stays in front of it.
            normalizers.Replace(Regex(rf"\A[{marks}\s]+"), " "),
            normalizers.Replace(Regex(f"[{marks}]"), ""),
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Replace(Regex(r"[\s▁]+"), " "),
            normalizers.Strip(left=False),
        ]
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, tokenizer.eos_token_id)])
    stripping = {"lstrip": True, "rstrip": True, "normalized": False}
    backend.add_special_tokens([AddedToken(token, **stripping) for token in tokenizer.all_special_tokens])
    return backend
