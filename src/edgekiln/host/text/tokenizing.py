"""Opens a release's tokenizer, and bounds the texts that it is given."""

from tokenizers import Tokenizer

from edgekiln.errors import KilnError
from edgekiln.limits import MAX_CHARACTERS

TOKEN_INPUTS = {  # What a release's README says of them.
    "input_ids": "the ids from `tokenizer.json`, padded on the right",
    "attention_mask": "1 on tokens and 0 on padding",
    "x": "each token's row of `embeddings.npy`",
    "kmask": "0 on tokens and -10000 on padding",
}


def open_tokenizer(content: str, *, splits_special_tokens: bool) -> Tokenizer:
    """`content` is a tokenizer.json, which has no place for whether a special token in a text is plain characters."""
    tokenizer = Tokenizer.from_str(content)
    tokenizer.encode_special_tokens = splits_special_tokens
    return tokenizer


def check_characters(*texts: str | None) -> None:
    if (count := max(len(text or "") for text in texts)) > MAX_CHARACTERS:
        raise KilnError(f"The text has {count:,} characters, and the limit is {MAX_CHARACTERS:,}. Split or shorten it.")
