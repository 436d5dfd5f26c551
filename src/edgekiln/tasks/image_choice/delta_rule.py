"""Computes the gated delta rule as matrix products that stay within fp16.

For each token, state = state * exp(g); state += k (beta (v - k . state)); output = q . state.
"""

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 64
_FORGOTTEN = -40.0  # exp() of this is nothing, and a chunk's sum of them is still finite in fp16.


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, room: int) -> Tensor:
    """q, k and v are [heads, length, size]; g and beta [heads, length, 1]. `room` is a fixed bound on the length.

    Tokens see only earlier ones, so padding on the right needs no mask.
    """
    heads, length, _ = q.shape
    chunks = -(-room // CHUNK)
    q, k, v, g, beta = (
        functional.pad(x, (0, 0, 0, chunks * CHUNK - length)).reshape(heads, chunks, CHUNK, -1)
        for x in (q, k, v, g.clamp_min(_FORGOTTEN), beta)
    )
    upto, before = torch.ones(CHUNK, CHUNK).tril(), torch.ones(CHUNK, CHUNK).tril(-1)
    # Sums over just the tokens between two positions. A difference of running sums would lose them in fp16.
    between = (upto @ (g * before)).exp() * upto
    since_start = (upto @ g).exp()
    keys = k.transpose(-1, -2)
    inverse = _unit_inverse((k * beta) @ keys * between)
    written, erased = inverse @ (v * beta), inverse @ (k * (beta * since_start))
    within, reading, lasting = q @ keys * between, q * since_start, keys * between[:, :, -1:]

    outputs, state = [], None
    for index in range(chunks):
        new = written[:, index] if state is None else written[:, index] - erased[:, index] @ state
        output, added = within[:, index] @ new, lasting[:, index] @ new
        outputs.append(output if state is None else output + reading[:, index] @ state)
        state = added if state is None else state * since_start[:, index, -1:] + added
    return torch.cat(outputs, 1)[:, :length]


def _unit_inverse(a: Tensor) -> Tensor:
    """Inverts the identity plus what lies below the diagonal of `a`. A power series would overflow.

    With X the inverse of the diagonal blocks, and C the blocks that join them in pairs, the pairs' is X - X C X.
    """
    order = torch.arange(CHUNK)

    def joining(size: int) -> Tensor:
        row, column = order[:, None] // size, order // size
        return a * ((row == column + 1) & (column % 2 == 0)).float()

    inverse = torch.eye(CHUNK) - joining(1)
    for level in range(1, CHUNK.bit_length() - 1):
        inverse = inverse - inverse @ joining(2**level) @ inverse
    return inverse
