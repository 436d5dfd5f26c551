"""Implements, for the executor, the operators that slide over, pad or resize a tensor's last axes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgekiln.weights import products

Ints = Sequence[int]


def conv(
    x: Tensor,
    weight: Tensor | products.PackedWeight,
    strides: Ints,
    pad_type: str,
    pad: Ints,
    dilations: Ints,
    groups: int,
    bias: Tensor | None = None,
) -> Tensor:
    if isinstance(weight, products.PackedWeight):
        return products.linear(x.movedim(1, -1), weight, bias).movedim(-1, 1)
    if pad_type == "valid" and len(x) == groups == max(*strides, *weight.shape[2:]) == 1:
        # A linear layer. With the weight on the left it takes two thirds of the time of torch's own.
        y = weight.flatten(1) @ x[0].flatten(1)
        return (y if bias is None else y.add_(bias[:, None])).view(1, -1, *x.shape[2:])
    x = pad_(x, _margins(x, weight.shape[2:], strides, dilations, pad_type, pad))
    return torch.convolution(x, weight, bias, strides, [0] * len(strides), dilations, False, [0] * len(strides), groups)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: Ints,
    pad_type: str,
    pad: Ints,
    dilations: Ints,
    groups: int,
    bias: Tensor | None = None,
    output_shape: Ints = (),
) -> Tensor:
    if pad_type == "same":
        raise NotImplementedError("same padding")
    whole = torch.convolution(x, weight, bias, strides, [0] * len(strides), dilations, True, [0] * len(strides), groups)
    return pad_(whole, [-side for side in pad]) if pad_type == "custom" else whole


def _margins(x: Tensor, kernels: Ints, strides: Ints, dilations: Ints, pad_type: str, pad: Ints) -> list[int]:
    if pad_type in ("valid", "custom"):
        return list(pad) if pad_type == "custom" else [0, 0] * len(strides)
    sides = []
    for size, kernel, stride, dilation in zip(x.shape[2:], kernels, strides, dilations, strict=True):
        total = max((-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
        halves = [total // 2, total - total // 2]
        sides += halves if pad_type == "same" else halves[::-1]
    return sides


def pooling(kind: str) -> Callable[..., Tensor]:
    def pool(
        x: Tensor,
        kernel_sizes: Ints,
        strides: Ints,
        pad_type: str,
        pad: Ints,
        ceil_mode: bool = False,
        exclude_padding_from_average: bool = False,
    ) -> Tensor:
        sides = _margins(x, kernel_sizes, strides, [1] * len(strides), pad_type, pad)
        window = partial(
            getattr(functional, f"{kind}_pool{len(strides)}d"),
            kernel_size=kernel_sizes,
            stride=strides,
            ceil_mode=ceil_mode,
        )
        pooled = window(pad_(x, sides, constant_val=-torch.inf if kind == "max" else 0.0))
        return pooled / window(pad_(torch.ones_like(x), sides)) if exclude_padding_from_average else pooled

    return pool


def pad_(x: Tensor, pad: Ints, mode: str = "constant", constant_val: float = 0.0) -> Tensor:
    """MIL lists the padded axes first to last, and torch last to first."""
    if not any(pad):
        return x
    pairs = [list(pad[index : index + 2]) for index in range(0, len(pad), 2)]
    while mode != "constant" and pairs[0] == [0, 0]:  # In these modes torch pads trailing axes only.
        pairs.pop(0)
    return functional.pad(
        x, [side for pair in pairs[::-1] for side in pair], mode, constant_val if mode == "constant" else None
    )


def upsample_nearest_neighbor(x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1) -> Tensor:
    return _resized(x, scale_factor_height, scale_factor_width, "nearest")


def upsample_bilinear(
    x: Tensor,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    if half_pixel_centers == align_corners:
        raise NotImplementedError("this sampling grid")
    return _resized(x, scale_factor_height, scale_factor_width, "bilinear", align_corners)


def resize_bilinear(
    x: Tensor, target_size_height: int, target_size_width: int, sampling_mode: str = "DEFAULT"
) -> Tensor:
    if sampling_mode not in ("STRICT_ALIGN_CORNERS", "UNALIGN_CORNERS"):
        raise NotImplementedError("this sampling grid")
    size = target_size_height, target_size_width
    return functional.interpolate(x, size, mode="bilinear", align_corners=sampling_mode != "UNALIGN_CORNERS")


def resample(
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    if coordinates_mode != "normalized_minus_one_to_one" or padding_mode == "symmetric":
        raise NotImplementedError("this sampling grid")
    outside = {"constant": "zeros"}.get(padding_mode, padding_mode)
    return functional.grid_sample(x - padding_value, coordinates, sampling_mode, outside, align_corners) + padding_value


def affine(x: Tensor, transform_matrix: Tensor, output_height: int, output_width: int, **sampling: Any) -> Tensor:
    matrices = transform_matrix.view(-1, 2, 3).expand(len(x), 2, 3)
    grid = functional.affine_grid(matrices, [*x.shape[:2], output_height, output_width], sampling["align_corners"])
    return resample(x, grid, **sampling)


def crop(x: Tensor, crop_height: Ints, crop_width: Ints) -> Tensor:
    return pad_(x, [-side for side in (*crop_height, *crop_width)])


def _resized(x: Tensor, height: float, width: float, mode: str, align_corners: bool | None = None) -> Tensor:
    """The factors only give the size, and the sampling grid follows from that."""
    size = int(x.shape[-2] * height), int(x.shape[-1] * width)
    planes = functional.interpolate(x.reshape(1, -1, *x.shape[-2:]), size, mode=mode, align_corners=align_corners)
    return planes.reshape(*x.shape[:-2], *size)
