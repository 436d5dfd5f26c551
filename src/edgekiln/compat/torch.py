"""Works around limits of torch.export."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def recurrent_layers_of_any_length() -> Iterator[None]:
    """Keeps torch.export from unrolling an LSTM or GRU to find its shapes, which would fix the length."""
    from torch.export import _patches

    _forget_kernels()
    try:
        with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
            yield
    finally:
        _forget_kernels()


def _forget_kernels() -> None:
    """torch remembers the kernel that an earlier export used, and would pass over the one that is registered now."""
    from torch import ops

    for operator in (ops.aten.lstm.input, ops.aten.gru.input):
        operator._dispatch_cache.clear()
