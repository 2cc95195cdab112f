"""Hashes of strings, to the bit as TensorFlow computes them."""

import math
import struct
from functools import partial
from typing import Any

import numpy as np

from devices.dtypes import ARRAYS, INT64, STRING, UINT8, UINT64
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.operands import check_min_rank
from devices.kernels.texts import listed, shown, text

MASK = (1 << 64) - 1
_MURMUR_FACTOR = 0xC6A4A7935BD1E995
_MURMUR_SEED = 0xDECAFCAFFE


def murmur(string: bytes) -> int:
    """TensorFlow's oldest hash: MurmurHash64A, with a seed of its own."""
    state = _MURMUR_SEED ^ len(string) * _MURMUR_FACTOR & MASK
    for word in struct.unpack_from(f"<{len(string) // 8}Q", string):
        word = word * _MURMUR_FACTOR & MASK
        state = (state ^ (word ^ word >> 47) * _MURMUR_FACTOR) * _MURMUR_FACTOR & MASK
    if rest := len(string) % 8:
        state = (state ^ int.from_bytes(string[-rest:], "little")) * _MURMUR_FACTOR & MASK
    state = (state ^ state >> 47) * _MURMUR_FACTOR & MASK
    return state ^ state >> 47


def fingerprints(items: list[bytes]) -> Any:
    """FarmHash's Fingerprint64 of each string, as a vector of uint64."""
    import farmhash

    # cityhash and pyfarmhash both install this module, and the later one overwrites the other.
    fingerprint64 = getattr(farmhash, "Fingerprint64", None) or farmhash.fingerprint64
    return np.fromiter(map(fingerprint64, items), UINT64, len(items))


@kernel("StringToHashBucketFast", shaped_by="")
def hash_bucket_fast(input: Tensor[bytes], /, *, num_buckets: int) -> Tensor[np.int64]:
    return _buckets(fingerprints(listed(input)), num_buckets, input.shape)


@kernel("StringToHashBucketStrong", shaped_by="")
def hash_bucket_strong(
    input: Tensor[bytes], /, *, num_buckets: int, key: tuple[int, ...]
) -> Tensor[np.int64]:
    from siphashc import siphash

    if len(key) != 2:
        raise invalid(f"Attr 'key' must have 2 elements, not {len(key)}.")
    keyed = partial(siphash, struct.pack("<2Q", key[0] & MASK, key[1] & MASK))
    return _buckets(np.fromiter(map(keyed, listed(input)), UINT64), num_buckets, input.shape)


@kernel("StringToHashBucket", shaped_by="")
def hash_bucket(string_tensor: Tensor[bytes], /, *, num_buckets: int) -> Tensor[np.int64]:
    hashes = np.fromiter(map(murmur, listed(string_tensor)), UINT64)
    return _buckets(hashes, num_buckets, string_tensor.shape)


def _buckets(hashes: Any, count: int, shape: tuple[int, ...]) -> Any:
    if count < 1:
        raise invalid(f"Attr 'num_buckets' must be positive, not {count}.")
    return (hashes % count).view(INT64).reshape(shape)


@kernel("Fingerprint", outputs="fingerprint", shaped_by="", T=ARRAYS)
def fingerprint(data: Tensor[T], method: Tensor[bytes], /) -> Tensor[np.uint8]:
    if (name := text(method, "method")) != b"farmhash64":
        raise invalid(f"The only method of fingerprinting is 'farmhash64', not {shown(name)}.")
    check_min_rank(data, 1, "data")
    rows = data.reshape(len(data), math.prod(data.shape[1:]))
    if data.dtype == STRING:
        rows = fingerprints(listed(rows)).reshape(rows.shape)
    if data.dtype != STRING or rows.shape[1] != 1:
        rows = fingerprints([row.tobytes() for row in rows])
    return rows.view(UINT8).reshape(len(data), 8)
