"""Shamir's secret sharing of 32-byte keys."""

import math
import secrets
from collections.abc import Iterable, Mapping

SHARE_BYTES = 33
# The smallest prime above 2^256.
_PRIME = 2**256 + 297


def split(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """A share for each holder. Any `threshold` of them give the secret, and fewer say nothing about it."""
    coefficients = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret, "little")]
    shares = {}
    for holder in holders:
        value, point = 0, holder + 1
        for coefficient in coefficients:
            value = value * point + coefficient
        shares[holder] = (value % _PRIME).to_bytes(SHARE_BYTES, "little")
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The secret, if these are enough true shares. Otherwise, unrelated bytes."""
    numerator, denominator = 0, 1
    for holder, share in shares.items():
        others = [other for other in shares if other != holder]
        above = int.from_bytes(share, "little") * math.prod(other + 1 for other in others)
        below = math.prod(other - holder for other in others)
        numerator, denominator = (numerator * below + above * denominator) % _PRIME, denominator * below % _PRIME
    return (numerator * pow(denominator, -1, _PRIME) % _PRIME).to_bytes(SHARE_BYTES, "little")[:32]
