"""Fixed features of 28-by-28 grey images. Each row depends on its own image alone, so they cost no epsilon."""

import math

import torch
import torch.nn.functional as F

SIDE = 28
ANGLES = 8
CELLS = 7
BLOBS = 2000
PIXELS = torch.arange(SIDE) - (SIDE - 1) / 2


def features(images, *, straighten=False):
    """`[n, 1, 28, 28]` images, light on dark and in any units, as `[n, 3969]` rows of length 1."""
    reference = balanced(scatter(random_blobs(BLOBS)))
    mean = reference.mean(0)
    across_channels = whitener((reference - mean).mT, strength=0.7)
    across_cells = whitener(reference - mean, strength=0.3)

    rows = torch.empty(len(images), mean.numel())
    for batch, out in zip(images.split(64), rows.split(64), strict=True):
        ink = batch - batch.amin((2, 3), keepdim=True)
        ink = ink / ink.amax((2, 3), keepdim=True).clamp_min(1e-12)
        maps = balanced(scatter((upright(ink) if straighten else ink).sqrt()))
        out.copy_(F.normalize((across_channels @ (maps - mean) @ across_cells).flatten(1)))
    return rows


def upright(ink):
    """Centre each image, remove its slant, and bring its height and width most of the way to a standard."""
    mass = F.normalize(ink[:, 0], p=1, dim=(1, 2))

    def mean(values):
        return (mass * values).sum((1, 2), keepdim=True)

    x, y = PIXELS * 2 / SIDE, PIXELS[:, None] * 2 / SIDE
    dx, dy = x - mean(x), y - mean(y)
    slant = mean(dx * dy) / (mean(dy**2) + 1e-4)
    height, width = (mean(dy**2) + 1e-4).sqrt(), (mean((dx - slant * dy) ** 2) + 1e-4).sqrt()
    down = (height / 0.42) ** 0.7 * y
    across = (width / 0.3) ** 0.7 * x + slant * down
    grid = torch.stack(torch.broadcast_tensors(across + mean(x), down + mean(y)), dim=-1)
    return F.grid_sample(ink, grid, mode="bicubic", align_corners=False).clamp(0, 1)


def morlet(width, radius):
    """A complex wavelet for each angle: a wave under a Gaussian, shifted so that it ignores even brightness."""
    x = torch.arange(-radius, radius + 1.0)
    angle = torch.arange(ANGLES)[:, None, None] * math.pi / ANGLES
    along, across = x[:, None] * angle.cos() + x * angle.sin(), x * angle.cos() - x[:, None] * angle.sin()
    window = F.normalize(torch.exp(-(along**2 + (across / 2) ** 2) / (2 * width**2)), p=1, dim=(1, 2))
    wave = torch.exp(0.6j * math.pi / width * along)
    return window * (wave - (window * wave).sum((1, 2), keepdim=True))


FINE, COARSE = morlet(0.8, radius=3), morlet(1.6, radius=5)


def modulus(maps, wavelets, stride):
    """The strength of each wavelet's response to each map."""
    filters = torch.cat([wavelets.real, wavelets.imag])[:, None]
    responses = F.conv2d(maps.reshape(-1, 1, SIDE, SIDE), filters, stride=stride, padding=filters.shape[-1] // 2)
    return torch.hypot(*responses.chunk(2, dim=1)).unflatten(0, maps.shape[:2]).flatten(1, 2)


def blur(centres, points, width):
    return torch.exp(-((centres[:, None] - points) ** 2) / (2 * width**2))


def scatter(ink):
    """Bruna and Mallat's scattering at two scales: `[n, channels, 49]` local means of 1, 8, 8 and 64 channels."""
    fine = modulus(ink, FINE, stride=1)
    groups = []
    for maps in (ink, fine, modulus(ink, COARSE, stride=2), modulus(fine, COARSE, stride=2)):
        cells = PIXELS.view(CELLS, -1).mean(1)
        pool = F.normalize(blur(cells, PIXELS[:: SIDE // maps.shape[-1]], width=1.8), p=1)
        groups.append(maps.flatten(2) @ torch.kron(pool, pool).T)
    return groups


def balanced(groups):
    """Lift faint responses, and give each group of channels a fixed length."""
    lengths = (0.5, 1, 1, 1.5)
    return torch.cat(
        [size * F.normalize(maps.sqrt(), dim=(1, 2)) for maps, size in zip(groups, lengths, strict=True)], 1
    )


def random_blobs(count):
    """Smooth noise, cut into shapes near the centre. They replace the data, whose statistics cost epsilon."""
    noise = torch.randn(count, 1, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    smooth = F.normalize(blur(PIXELS, PIXELS, width=2.5))
    distance = PIXELS[:, None] ** 2 + PIXELS**2
    return (3 * (smooth @ noise @ smooth.T + 0.5 - distance / 70)).clamp(0, 1)


def whitener(samples, strength):
    """Partly decorrelates the last axis. Otherwise a few directions would use up each clipped update."""
    rows = samples.flatten(0, -2)
    variances, directions = torch.linalg.eigh(rows.T @ rows)
    return directions * (variances / variances.mean() + 0.1) ** (-strength / 2) @ directions.T
