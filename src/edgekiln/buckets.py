"""Names and orders buckets. A bucket is a length, or a size for each of several varying axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

Bucket = int | Sequence[int]


def sizes_of(bucket: Bucket) -> tuple[int, ...]:
    return (bucket,) if isinstance(bucket, int) else tuple(bucket)


def bucket_name(bucket: Bucket) -> str:
    """Names a bucket, as in 64 or 32x48. Its function's name has an L in front."""
    return "x".join(map(str, sizes_of(bucket)))


def bucket_of(name: str) -> Any:
    sizes = tuple(map(int, name.removeprefix("L").split("x")))
    return sizes if sizes[1:] else sizes[0]


def ascending(buckets: Iterable[Any]) -> list[Any]:
    return sorted(buckets, key=lambda bucket: (math.prod(sizes_of(bucket)), sizes_of(bucket)))


def smallest_for(sizes: Sequence[int], buckets: Iterable[Bucket]) -> tuple[int, ...] | None:
    """Gives the first of the ascending `buckets` that holds these sizes."""
    return next((each for each in map(sizes_of, buckets) if all(map(int.__le__, sizes, each))), None)


def within(sizes: Sequence[int], buckets: Sequence[Bucket]) -> tuple[int, ...]:
    """Gives the sizes, cut as little as it takes for one of the buckets to hold them."""
    return max((tuple(map(min, sizes, sizes_of(bucket))) for bucket in buckets), key=math.prod)
