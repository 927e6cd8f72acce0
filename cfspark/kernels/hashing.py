"""Pseudo-random values derived from ids, so they are equal for any partitioning and any run."""

from typing import TypeVar

import numpy as np
import pyarrow as pa

from cfspark.kernels.jit import compile_inline, compile_kernel

Bits = TypeVar("Bits", np.ndarray, np.uint64)


@compile_inline
def mix_bits(bits: Bits) -> Bits:
    """Apply SplitMix64 to a uint64 or, when called from Python, to an array of them."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def seed_hashes(hashes: np.ndarray, seed: int) -> np.ndarray:
    return mix_bits(hashes ^ mix_bits(np.array([seed % 2**64], np.uint64)))


def draw_uniform(hashes: np.ndarray) -> np.ndarray:
    """Return a uniform variate in [0, 1) for each hash."""
    return (mix_bits(hashes) >> np.uint64(11)) / 2.0**53


def hash_bytes(values: pa.Array) -> np.ndarray:
    """Return a uint64 hash (FNV-1a, then SplitMix64) of each string or binary value."""
    values = values.cast(pa.large_binary())
    _, buffer, data = values.buffers()
    offsets = np.frombuffer(buffer or bytes(8), np.int64)[values.offset :][: len(values) + 1]
    return _hash_bytes(offsets.copy(), np.frombuffer(data or b"", np.uint8).copy())


@compile_kernel
def _hash_bytes(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(hashes)):
        bits = np.uint64(0xCBF29CE484222325)
        for byte in data[offsets[index] : offsets[index + 1]]:
            bits = (bits ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        hashes[index] = mix_bits(bits)
    return hashes
