"""A plan turns privacy settings into a run's sampler, clipping, noise and ledger, so they cannot disagree."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor, nn

from feddl_torch.blocks import Block
from feddl_torch.errors import ProtocolError, SettingError
from feddl_torch.privacy.adaptive import AdaptiveNorm
from feddl_torch.privacy.dp_sgd import NoisySteps
from feddl_torch.privacy.encoding import ColumnSender, Encoder, upload_block
from feddl_torch.privacy.hosvd import Denoiser
from feddl_torch.privacy.integers import Codec, IntegerSum, MeanCodec
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.sampling import fixed_size_cohort
from feddl_torch.privacy.settings import LARGEST_SCALE, SMALLEST_CLIP_NORM, Privacy
from feddl_torch.reducers import AggregationRule, CustomRule, Reducer, WeightedMean
from feddl_torch.secagg import SecureAggregation
from feddl_torch.tally import Tally
from feddl_torch.weights import Layout


@dataclass(frozen=True, kw_only=True)
class RunShape:
    """The public constants of a run. `population` is `None` when someone else chooses the clients.

    Attributes:
        remote: The clients are real sites, so one that cannot take its turn must not stop the others.
        watched: Others can see who is drawn, as they can in a network's traffic.
        listed_sizes: Gives every client's number of examples, or none if they are not cheap to know.
    """

    population: int | None = None
    clients_per_round: int | None = None
    rounds: int | None = None
    weighting: Literal["examples", "uniform"] | None = None
    aggregation: AggregationRule | None = None
    secure: SecureAggregation | None = None
    remote: bool = False
    watched: bool = False
    listed_sizes: Callable[[], list[int]] = list

    def __post_init__(self) -> None:
        if self.population and (self.clients_per_round or 0) > self.population:
            raise SettingError(
                f"clients_per_round={self.clients_per_round} is more than the {self.population} clients that exist"
            )
        if isinstance(self.aggregation, type):
            raise SettingError(f"aggregation must be a rule and not a class; write {self.aggregation.__name__}(...)")
        if self.secure and self.aggregation:
            raise SettingError("an aggregation rule needs each client's update, which secure aggregation hides")

    @property
    def cohort(self) -> int | None:
        return self.clients_per_round or self.population


class Roster(Protocol):
    """What clients declare in public."""

    def sizes(self, clients: Iterable[int]) -> dict[int, int]:
        """The number of examples of each of these clients that has any."""

    def batching(self, client: int, size: int) -> tuple[int, int]:
        """The batch size of this client, which has this many examples, and its steps in a round."""


class Collection(NamedTuple):
    """What becomes of a round's updates.

    Attributes:
        reducer: The server's half.
        encoder: The clients' half, if they do not send their updates as they are.
        dp_sgd: Each client's steps, if clients do not train as they like.
    """

    reducer: Reducer
    encoder: Encoder | ColumnSender | None = None
    dp_sgd: Mapping[int, NoisySteps] | None = None


class Plan:
    """A run without DP. Private plans override each step."""

    settings: Privacy | None = None
    private = False
    per_example = False
    secret_cohorts = False
    denoiser: Denoiser | None = None
    adaptive: AdaptiveNorm | None = None
    server_gain = 1.0

    def __init__(self, model: nn.Module, shape: RunShape) -> None:
        self.shape = shape
        # Buffers are outside the clipped vector, so under DP they never leave a client.
        self.layout = Layout(model, buffers=not self.private)
        self.sum_terms = shape.secure.terms(shape.cohort or 0) if shape.secure else None

    @property
    def epsilon(self) -> float:
        return math.inf

    def client_epsilon(self, client: int) -> float:
        return math.inf

    @property
    def rounds_charged(self) -> int:
        return 0

    def turns(self, client: int, entries: int) -> int:
        """For how many of the first rounds this client is charged."""
        return 0

    @property
    def pays_ahead(self) -> bool:
        """Whether a client's spending does not follow the turns that it sees, so that a site pays for all at once."""
        return False

    def offer(self) -> Privacy | None:
        """The settings that give a site this plan. They hold no secret."""
        return None

    def binding_settings(self) -> dict[str, float | str | None]:
        """What a resumed run must have unchanged, where `settings` do not say it or must not be written."""
        return {}

    def affords_round(self) -> bool:
        return True

    def charge(self, roster: Roster | None) -> None:
        """Pay for a round, before any client is contacted."""

    def draw(self, public_seed: int) -> list[int]:
        """The cohort of the round that was last charged."""
        return fixed_size_cohort(self.shape.population or 0, self.shape.cohort or 0, public_seed)

    def announcement(self) -> dict[str, float]:
        """The public state that clients need for the next round."""
        return {"clip_norm": self.adaptive.norm} if self.adaptive else {}

    def adopt(self, announcement: Mapping[str, float]) -> None:
        """At a site, before `collection`. The noise follows the clip norm, so no announcement changes epsilon."""
        if set(announcement) != set(self.announcement()):
            raise ProtocolError(f"a round of this run must announce exactly {sorted(self.announcement())}")
        if self.adaptive:
            norm = announcement["clip_norm"]
            if not (isinstance(norm, (int, float)) and SMALLEST_CLIP_NORM <= norm <= LARGEST_SCALE):
                raise ProtocolError(f"an announced clip norm must be from {SMALLEST_CLIP_NORM:g} to {LARGEST_SCALE:g}")
            self.adaptive = AdaptiveNorm(float(norm))

    @property
    def upload_width(self) -> int:
        """The values in a row that a client sends, before any encoding for a secure sum."""
        return self.layout.size

    def upload_block(self, row: Tensor, weight: float, client: int) -> Block:
        """One client's flat row, as a reducer takes it."""
        if row.shape != (self.upload_width,):
            raise ProtocolError(f"an upload must have {self.upload_width} values, not shape {tuple(row.shape)}")
        return upload_block(self.layout, row[None], [weight], [client])

    def collection(self, tally: Tally, cohort: Sequence[int], roster: Roster | None) -> Collection:
        """For the round that was last charged."""
        layout, uniform = self.layout, self.shape.weighting == "uniform"
        if self.sum_terms and roster:
            codec = MeanCodec(self.upload_width, dict.fromkeys(cohort, 1) if uniform else roster.sizes(cohort))
            # A blank hides no one else in the sum, so it is sent only where a client's own silence must be hidden.
            encoder = Encoder(layout, tally, limit=codec.LIMIT, blanks=self.private and not self.per_example)
            return Collection(self._secure_sum(codec), encoder)
        if self.shape.aggregation is not None:
            return Collection(CustomRule(layout, tally, self.shape.aggregation, uniform=uniform))
        return Collection(WeightedMean(layout, tally, uniform=uniform))

    def _secure_sum(self, codec: Codec) -> IntegerSum:
        assert self.sum_terms is not None
        assert self.shape.secure is not None
        return IntegerSum(codec, self.sum_terms, self.layout.device, masked=self.shape.secure.masks)

    def release(self, reducer: Reducer) -> Tensor:
        """The flat update and any further columns, as they may be published, for the round that was last charged."""
        return reducer.result().to(self.layout.dtype)

    def post_process(self, released: Tensor) -> tuple[Tensor, dict[str, float]]:
        """The update to apply, and the figures that came with it. It moves `denoiser` and `adaptive` on."""
        return released, {}

    def summary(self, rounds_left: int) -> str:
        return "No differential privacy."

    def concerns(self) -> list[str]:
        """Settings that are allowed but are probably a mistake."""
        return []

    def report(self) -> PrivacyReport:
        return PrivacyReport()
