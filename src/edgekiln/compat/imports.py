"""Keeps a library from importing what it finds installed."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager


@contextmanager
def hidden(names: Collection[str]) -> Iterator[None]:
    saved = {name: sys.modules[name] for name in names if name in sys.modules}
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]  # None makes an import fail.
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(saved)
