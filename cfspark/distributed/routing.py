"""Keys that Spark's hash partitioning sends to a chosen partition."""

from functools import cache

import numpy as np


@cache
def compute_routes(partition_count: int) -> tuple[int, ...]:
    """For each partition, an int whose hash selects it.

    Hashing the partition indexes themselves would give some tasks several blocks and others none.
    """

    def rotate_left(bits: np.ndarray, distance: int) -> np.ndarray:
        return (bits << np.uint32(distance)) | (bits >> np.uint32(32 - distance))

    # Murmur3 of one int with seed 42, which is Spark's `hash`.
    bits = np.arange(40 * partition_count, dtype=np.uint32)
    bits = rotate_left(bits * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    bits = rotate_left(bits ^ np.uint32(42), 13) * np.uint32(5) + np.uint32(0xE6546B64)
    bits ^= np.uint32(4)
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    bits ^= bits >> np.uint32(16)
    return tuple(np.unique(bits.view(np.int32) % partition_count, return_index=True)[1].tolist())


def format_routes(partition_count: int) -> str:
    """The routes as a Spark SQL array."""
    return f"array({','.join(map(str, compute_routes(partition_count)))})"
