"""`CentralDP`: the server adds Gaussian noise to each round's clipped sum or mean."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.precision import full_precision
from feddl_torch.privacy.accounting import GaussianEvent
from feddl_torch.privacy.clipping import Clip, ClippedSum
from feddl_torch.privacy.encoding import ColumnSender
from feddl_torch.privacy.figures import ClippedRows, taken_losses
from feddl_torch.privacy.hosvd import Denoiser
from feddl_torch.privacy.integers import SumCodec
from feddl_torch.privacy.modes.client_level import ClientLevelPlan
from feddl_torch.privacy.noise import add_gaussian_noise
from feddl_torch.privacy.plan import Collection, Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport, rounded_up
from feddl_torch.privacy.sampling import poisson_cohort
from feddl_torch.privacy.settings import CentralDP
from feddl_torch.reducers import Reducer
from feddl_torch.tally import Tally


class CentralPlan(ClientLevelPlan):
    name = "Central DP"
    settings: CentralDP

    def __init__(self, model: nn.Module, shape: RunShape, settings: CentralDP) -> None:
        super().__init__(model, shape, settings)
        if settings.clip == "aggregate":
            self._divisor = 1
            self.remedy = "lower the noise, or use CentralDP(clip='client'), which needs far less for one epsilon"
        elif shape.aggregation is None:
            self._divisor = self._uniform_cohort("clip='client'")
        else:
            raise SettingError("an aggregation rule couples clients, so under CentralDP it needs clip='aggregate'")
        if shape.secure and settings.sampling == "poisson":
            raise SettingError("secure aggregation shows clients their cohort, so sampling='poisson' amplifies nothing")
        if shape.watched and settings.sampling == "poisson":
            raise SettingError(
                "traffic shows who is drawn, so sampling='poisson' amplifies nothing; leave it out, or assert that "
                "nobody watches with RemoteClients(secret_traffic=True)"
            )
        # Only cohorts that this plan draws in secret amplify privacy.
        self._rate = 1.0
        if self.rotation and not (shape.secure or shape.watched or settings.sampling == "rotate"):
            self._rate, self.rotation = self.rotation.size / self.rotation.population, None
        self.secret_cohorts = self._rate < 1
        self._calibrate(partial(GaussianEvent, sample_rate=self._rate))
        if settings.hosvd is not None:
            self.denoiser = Denoiser(settings.hosvd, self.layout)

    @property
    def _clip(self) -> Clip:
        return Clip(self.clip_norm, self.settings.per_tensor)

    @property
    def _sensitivity(self) -> float:
        # One client can swing a clipped mean from one side of the ball to the other.
        return 2 * self.clip_norm if self.settings.clip == "aggregate" else self.figures.row_norm / self._divisor

    @property
    def mean_noise_std(self) -> float:
        return self.noise_std

    @property
    def upload_width(self) -> int:
        return super().upload_width if self.sum_terms else self.layout.size + self.figures.loss_width

    @property
    def pays_ahead(self) -> bool:
        return self.secret_cohorts

    def draw(self, public_seed: int) -> list[int]:
        if self.rotation:
            return super().draw(public_seed)
        return poisson_cohort(self.shape.population or 0, self._rate, self._stream("cohort"))

    def collection(self, tally: Tally, cohort: Sequence[int], roster: Roster | None) -> Collection:
        if self.settings.clip == "aggregate":
            return super().collection(tally, cohort, roster)
        layout, figures = self.layout, self.figures
        if self.sum_terms:
            codec = SumCodec(
                self.upload_width, self.sum_terms.cohort, figures.row_norm, divisor=1, noised=not self._noiseless
            )
            return Collection(self._secure_sum(codec), self._encoder(tally, self._clip))
        if not figures.width:
            return Collection(ClippedSum(layout, tally, self._clip))
        self._ask_for_losses(tally)
        sender = ColumnSender(layout, lambda clients: figures.loss_columns(taken_losses(tally, clients)))
        return Collection(ClippedRows(layout, tally, self._clip, figures), sender if figures.loss else None)

    def release(self, reducer: Reducer) -> Tensor:
        update = reducer.result()
        if self.settings.clip == "aggregate":
            clipped = ClippedSum(self.layout, Tally(self.layout.device), self._clip)
            clipped.add_vector(update)
            update = clipped.result()
        with full_precision(self.layout.device):
            self._add_noise(update)
        return update.to(self.layout.dtype)

    def _add_noise(self, total: Tensor) -> None:
        add_gaussian_noise(total, self._stream("noise"), std=self.noise_std, divisor=self._divisor)

    def _denoise(self, update: Tensor) -> None:
        if self.denoiser is not None:
            with full_precision(self.layout.device):
                self.denoiser = self.denoiser.step(update, self.noise_std)

    def report(self) -> PrivacyReport:
        report = super().report()
        clipped = "each update" if self.settings.clip == "client" else "the mean update"
        seen = "each round's sum before the noise" if self.sum_terms else "each update and who was drawn"
        return replace(
            report,
            sample_rate=self._rate,
            trusted=f"the server, which sees {seen}",
            mechanism=f"{clipped} is clipped to norm {self._clip.norm:g}; the mean gets Gaussian noise of "
            f"standard deviation {self.noise_std:.4g} (noise multiplier {self.multiplier:.4g})",
            sampling=f"secret Poisson sampling at rate {self._rate:.4g}" if self.secret_cohorts else report.sampling,
            notes=(*report.notes, *self._comparison_with_client_clipping()),
        )

    def _comparison_with_client_clipping(self) -> tuple[str, ...]:
        cohort, turns = self.shape.cohort, self.turns(0, self.ledger.entries)
        if self.settings.clip == "client" or not (cohort and self.noise_std and turns):
            return ()
        other = GaussianEvent(self.noise_std * cohort / self._clip.norm, self._rate)
        epsilon = rounded_up(self.ledger.cost({other: turns}))
        return (f"A run with the same noise and CentralDP(clip='client') would have spent only {epsilon}.",)
