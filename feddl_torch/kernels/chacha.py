"""ChaCha20 (RFC 8439) as a Triton kernel, so that a GPU makes its own keystream. Importing this needs Triton."""

import torch
import triton
import triton.language as tl

from feddl_torch.kernels import OPTIONS

BLOCKS_PER_PROGRAM = 256


@triton.jit
def _mix(x: tl.tensor, y: tl.tensor, z: tl.tensor, bits: tl.constexpr) -> tuple[tl.tensor, ...]:
    x += y
    z ^= x
    return x, (z << bits) | (z >> (32 - bits))


@triton.jit
def _quarter_round(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, ...]:
    a, d = _mix(a, b, d, 16)
    c, b = _mix(c, d, b, 12)
    a, d = _mix(a, b, d, 8)
    c, b = _mix(c, d, b, 7)
    return a, b, c, d


@triton.jit
def _store_pair(out: tl.tensor, low: tl.tensor, high: tl.tensor, inside: tl.tensor) -> None:
    word = low.to(tl.uint64) | (high.to(tl.uint64) << 32)
    tl.store(out, word.to(tl.int64, bitcast=True), mask=inside)


@triton.jit
def _load(state: tl.tensor, position: tl.constexpr, zeros: tl.tensor) -> tl.tensor:
    return zeros + tl.load(state + position).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["blocks"])
def kernel(state: tl.tensor, out: tl.tensor, blocks: tl.tensor, WIDTH: tl.constexpr) -> None:
    """`state` is the four constants and the key. The nonce is zero, and each lane's counter is its block."""
    block = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    zeros = tl.zeros((WIDTH,), tl.uint32)
    counter = block.to(tl.uint32)
    s0, s1, s2, s3 = _load(state, 0, zeros), _load(state, 1, zeros), _load(state, 2, zeros), _load(state, 3, zeros)
    s4, s5, s6, s7 = _load(state, 4, zeros), _load(state, 5, zeros), _load(state, 6, zeros), _load(state, 7, zeros)
    s8, s9, s10, s11 = _load(state, 8, zeros), _load(state, 9, zeros), _load(state, 10, zeros), _load(state, 11, zeros)
    x0, x1, x2, x3, x4, x5, x6, x7 = s0, s1, s2, s3, s4, s5, s6, s7
    x8, x9, x10, x11, x12, x13, x14, x15 = s8, s9, s10, s11, counter, zeros, zeros, zeros
    for _ in range(10):
        x0, x4, x8, x12 = _quarter_round(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter_round(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter_round(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter_round(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)
    out += block
    inside = block < blocks
    _store_pair(out, x0 + s0, x1 + s1, inside)
    _store_pair(out + blocks, x2 + s2, x3 + s3, inside)
    _store_pair(out + 2 * blocks, x4 + s4, x5 + s5, inside)
    _store_pair(out + 3 * blocks, x6 + s6, x7 + s7, inside)
    _store_pair(out + 4 * blocks, x8 + s8, x9 + s9, inside)
    _store_pair(out + 5 * blocks, x10 + s10, x11 + s11, inside)
    _store_pair(out + 6 * blocks, x12 + counter, x13, inside)
    _store_pair(out + 7 * blocks, x14, x15, inside)


def chacha_blocks(key: bytes, blocks: int, device: torch.device) -> torch.Tensor:
    """The first `blocks` cipher blocks, up to 2^27, as the columns of an `[8, blocks]` int64 tensor."""
    state = torch.frombuffer(bytearray(b"expand 32-byte k" + key), dtype=torch.int32).to(device, non_blocking=True)
    out = torch.empty(8, blocks, dtype=torch.int64, device=device)
    with torch.cuda.device_of(out):
        kernel[(triton.cdiv(blocks, BLOCKS_PER_PROGRAM),)](state, out, blocks, BLOCKS_PER_PROGRAM, **OPTIONS)
    return out
