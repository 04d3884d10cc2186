"""What the user asks for."""

import math
from dataclasses import dataclass, field
from typing import Literal

from feddl_torch import checks
from feddl_torch.errors import SettingError
from feddl_torch.privacy.accounting import ACCOUNTANTS, Accountant

# Within these limits no square or scale that clipping and noise need leaves float32's range.
SMALLEST_CLIP_NORM = 1e-10
LARGEST_SCALE = 1e10
_SMALLEST_SHARE, _LARGEST_SHARE = 0.001, 0.45
_MOST_BUFFERS = 16
_WAYS_TO_SET_NOISE = ("epsilon", "noise_multiplier", "noise_std")


@dataclass(frozen=True, kw_only=True)
class HOSVD:
    """Low-rank denoising of updates that are already noised. It does not change epsilon.

    Attributes:
        rank: The most singular directions that may count as signal.
        mode: The axis to unfold each tensor along (its last, if it has fewer), or `None` for every axis.
    """

    rank: int = 8
    mode: int | None = 0

    def __post_init__(self) -> None:
        checks.integer("rank", self.rank)
        checks.optional_integer("mode", self.mode, low=0)


def _accept(settings: object, name: str, *, high: float, low: float = 0, exclusive: bool = False) -> None:
    # Stored as a Python float: a NumPy float32 would drag the accounting down to its precision.
    value = checks.number(name, getattr(settings, name), low=low, high=high, exclusive=exclusive)
    object.__setattr__(settings, name, value)


@dataclass(frozen=True, kw_only=True)
class AutoClip:
    """A `clip_norm` that follows a quantile of the updates' norms, which is estimated within the same epsilon.

    Attributes:
        start: The first round's norm. A poor guess costs a few rounds.
        quantile: The share of updates to leave unclipped, as far as `max_noise` allows.
        rate: Once settled, a round multiplies the norm by exp(rate * (quantile - share unclipped)).
        share: Of the budget, as a part of z^-2. The update's noise grows by 1 / sqrt(1 - all shares).
        max_noise: The norm stays so low that the whole run's noise is at most this many times the size of the
            weights. `None` follows the quantile wherever it goes.
    """

    start: float = 0.1
    quantile: float = 0.8
    rate: float = 0.2
    share: float = 0.05
    max_noise: float | None = 1.3

    def __post_init__(self) -> None:
        _accept(self, "start", low=SMALLEST_CLIP_NORM, high=LARGEST_SCALE)
        _accept(self, "quantile", high=1, exclusive=True)
        _accept(self, "rate", high=1, exclusive=True)
        if self.max_noise is not None:
            _accept(self, "max_noise", high=LARGEST_SCALE, exclusive=True)
        _accept(self, "share", low=_SMALLEST_SHARE, high=_LARGEST_SHARE)


@dataclass(frozen=True, kw_only=True)
class PrivateMean:
    """A mean over each round's clients that is released within the same epsilon; under `RecordDP`, over examples.

    Attributes:
        high: A client's value is clipped to the range from `low` to this. The noise is in proportion to that range.
        share: Of the budget, as a part of z^-2. The update's noise grows by 1 / sqrt(1 - all shares).
    """

    high: float
    low: float = 0.0
    share: float = 0.05

    def __post_init__(self) -> None:
        _accept(self, "low", low=-LARGEST_SCALE, high=LARGEST_SCALE)
        _accept(self, "high", low=self.low, high=2 * LARGEST_SCALE, exclusive=True)
        _accept(self, "share", low=_SMALLEST_SHARE, high=_LARGEST_SHARE)


@dataclass(frozen=True, kw_only=True)
class BLT:
    """Noise that is correlated across rounds, for cohorts that cannot be secret. `BLT()` is optimised for the run.

    Attributes:
        decays: Each buffer's θ, from 0 to 1.
        scales: Each buffer's ω. None is negative, and their sum is at most 1.
    """

    decays: tuple[float, ...] | None = None
    scales: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        decays, scales = self.decays, self.scales
        if decays is None and scales is None:
            return
        listed = isinstance(decays, (tuple, list)) and isinstance(scales, (tuple, list))
        if not (listed and decays and scales and len(decays) == len(scales) <= _MOST_BUFFERS):
            raise SettingError(f"give BLT 1 to {_MOST_BUFFERS} decays and as many scales, or neither")
        for name, values in (("decays", decays), ("scales", scales)):
            object.__setattr__(self, name, tuple(checks.number(f"each of {name}", value, high=1) for value in values))
        if math.fsum(scales) > 1:
            raise SettingError("BLT's scales must add up to at most 1, or its sensitivity has no known bound")


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """What every privacy mode takes. Give exactly one of `epsilon`, `noise_multiplier` and `noise_std`.

    Attributes:
        clip_norm: The L2 bound C. `"auto"`, which is `AutoClip()`, adapts it to the updates.
        epsilon: The budget. Noise is calibrated to spend it in `rounds`, and no round runs past it.
        noise_multiplier: The noise's standard deviation over the sensitivity. Zero only clips.
        noise_std: The noise's standard deviation, at the place that each mode names.
        delta: By default min(1e-5, n^-1.1), for n protected clients or rows.
        accountant: `"pld"` is tighter than `"rdp"`, so a budget needs less noise. It needs the extra `pld`.
        train_loss: Release the mean training loss of each round, so that it may be published.
        seed: Makes secret samples and noise repeatable, and so removable by anyone who knows it.
    """

    clip_norm: float | Literal["auto"] | AutoClip
    epsilon: float | None = None
    noise_multiplier: float | None = None
    noise_std: float | None = None
    delta: float | None = None
    accountant: Accountant = "rdp"
    train_loss: PrivateMean | None = None
    seed: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        given = [name for name in _WAYS_TO_SET_NOISE if getattr(self, name) is not None]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise SettingError(f"give exactly one of epsilon, noise_multiplier and noise_std; got {found}")
        if isinstance(self.clip_norm, str):
            if self.clip_norm != "auto":
                raise SettingError(f"clip_norm must be a number, 'auto' or an AutoClip, not {self.clip_norm!r}")
            object.__setattr__(self, "clip_norm", AutoClip())
        if not isinstance(self.clip_norm, AutoClip):
            _accept(self, "clip_norm", low=SMALLEST_CLIP_NORM, high=LARGEST_SCALE)
        elif self.noise_std is not None:
            raise SettingError(
                "the noise must follow an adaptive clip_norm; give epsilon or noise_multiplier, not noise_std"
            )
        if not isinstance(self.train_loss, (PrivateMean, type(None))):
            raise SettingError(f"train_loss needs a range, as in PrivateMean(high=3.0), not {self.train_loss!r}")
        _accept(self, given[0], high=LARGEST_SCALE, exclusive=given[0] == "epsilon")
        if self.delta is not None:
            _accept(self, "delta", high=1, exclusive=True)
        checks.choice("accountant", self.accountant, ACCOUNTANTS)
        checks.optional_integer("seed", self.seed, low=0)


@dataclass(frozen=True, kw_only=True)
class CentralDP(Privacy):
    """Protects whole clients, with a trusted server that adds Gaussian noise of `noise_std` to the mean update.

    All released models together are (epsilon, delta)-DP for one client's data being present or blank.
    Give `clip_norm`, and exactly one of `epsilon`, `noise_multiplier` and `noise_std`.

    Attributes:
        clip: `"client"` clips each update, for a sensitivity of C / clients_per_round.
            `"aggregate"` clips their mean, for a sensitivity of 2C.
        per_tensor: Clip each of the L trainable tensors to C / sqrt(L).
        hosvd: Denoise the noised updates.
        sampling: `"poisson"` draws secret cohorts, which amplify privacy. `"rotate"` takes clients in turn, for
            where cohorts cannot be secret. By default Poisson, and rotation under secure aggregation.
        correlated: Let each round's noise cancel part of the earlier noise (DP-FTRL). Cohorts then rotate, the first
            round pays for all `rounds`, and `noise_std` is that of each round's fresh draw.
    """

    clip: Literal["client", "aggregate"] = "client"
    per_tensor: bool = False
    hosvd: HOSVD | None = None
    sampling: Literal["poisson", "rotate"] | None = None
    correlated: BLT | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("clip", self.clip, ("client", "aggregate"))
        checks.flag("per_tensor", self.per_tensor)
        checks.optional_instance("hosvd", self.hosvd, HOSVD)
        checks.choice("sampling", self.sampling, ("poisson", "rotate", None))
        if checks.optional_instance("correlated", self.correlated, BLT):
            if self.sampling == "poisson":
                raise SettingError("correlated noise needs a client's turns kept apart; leave out sampling='poisson'")
            if self.hosvd:
                raise SettingError("hosvd takes each round's noise to be independent; leave out it or correlated")
        if self.clip == "aggregate" and (self.train_loss or isinstance(self.clip_norm, AutoClip)):
            raise SettingError(
                "train_loss and clip_norm='auto' ride on each client's clipped update, and clip='aggregate' clips only "
                "their mean; use clip='client'"
            )


@dataclass(frozen=True, kw_only=True)
class LocalDP(Privacy):
    """Protects whole clients and trusts nobody: each clips its update and adds Gaussian noise of `noise_std`.

    All that a client sends in the run is (epsilon, delta)-DP.
    Give `clip_norm`, and exactly one of `epsilon`, `noise_multiplier` and `noise_std`.

    Attributes:
        adjacency: `"replace"` hides a client's data among all other data, at a sensitivity of 2C.
            `"zero"` hides only whether it is present or blank, at a sensitivity of C.
    """

    adjacency: Literal["replace", "zero"] = "replace"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("adjacency", self.adjacency, ("replace", "zero"))


@dataclass(frozen=True, kw_only=True)
class DistributedDP(Privacy):
    """Protects whole clients, even from the server: each adds a share of the noise, under secure aggregation.

    All sums together are (epsilon, delta)-DP for one client's data being present or blank, if the server follows
    the protocol and few clients collude. `noise_std` is on the sum of the fewest honest clients that a round can have.
    Give `clip_norm`, and exactly one of `epsilon`, `noise_multiplier` and `noise_std`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accountant == "pld":
            raise SettingError("Skellam noise on a vector has only a Rényi bound; leave out accountant='pld'")


@dataclass(frozen=True, kw_only=True)
class RecordDP(Privacy):
    """Protects each row of each client's data, and trusts nobody else: clients train by DP-SGD.

    All that a client sends in the run is (epsilon, delta)-DP for one row being present or blank. `clip_norm` bounds
    one example's gradient, and `noise_std` is on a batch's sum.
    Give `clip_norm`, and exactly one of `epsilon`, `noise_multiplier` and `noise_std`.
    """


def default_delta(units: int | None) -> float:
    return 1e-5 if units is None else min(1e-5, float(units**-1.1))
