"""Gives chat templates the date. A build is told a fixed one, so that equal inputs give equal bytes on any day."""

import os
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from types import SimpleNamespace
from unittest import mock

FIXED_DATE = "EDGEKILN_DATE"  # An environment variable, in ISO form.
BUILD_DATE = "2025-01-15T12:00"


def now() -> datetime:
    given = os.environ.get(FIXED_DATE)
    return datetime.fromisoformat(given) if given else datetime.now()


def as_in_a_build() -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, {FIXED_DATE: BUILD_DATE})


def in_transformers() -> AbstractContextManager[object]:
    """Has transformers read the same clock. It lets no function be passed to a template."""
    if FIXED_DATE not in os.environ:
        return nullcontext()
    return mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=now))
