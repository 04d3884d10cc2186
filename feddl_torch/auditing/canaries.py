"""Real sessions in which some clients, or rows, are canaries: each pushes on one weight if its coin says so."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from feddl_torch.auditing.bound import Coins
from feddl_torch.auditing.rows import Rows
from feddl_torch.data.reader import Data
from feddl_torch.privacy.blt import decorrelated
from feddl_torch.privacy.integers import Reals
from feddl_torch.privacy.modes import make_plan
from feddl_torch.privacy.modes.correlated import CorrelatedPlan
from feddl_torch.privacy.modes.private import PrivatePlan
from feddl_torch.privacy.plan import RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import CentralDP, LocalDP, Privacy, RecordDP
from feddl_torch.session import Session
from feddl_torch.trainer import ClientTrainer

Positions = NDArray[np.int64]

_CONTROLS = 256
# A round's work grows with the square of the canaries that need a weight of their own in one update.
_MOST_IN_ONE_UPDATE, _MOST_IN_ONE_RUN = 1024, 2048
# In clip norms. Left unclipped, the smallest does not wrap an integer sum, and the largest outdoes any noise.
_STRENGTHS = np.array([1e1, 1e4, 1e7])
_MATRIX_ROWS = 4


class _Board(nn.Module):
    """Each slot has a weight in a vector and one in a matrix, so that `per_tensor` and HOSVD have work to do."""

    def __init__(self, slots: int, matrix_share: float) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(slots))
        self.matrix = nn.Parameter(torch.zeros(_MATRIX_ROWS, slots // _MATRIX_ROWS))
        self._matrix_share = matrix_share

    def forward(self) -> Tensor:
        return self.by_slot(torch.cat([self.vector, self.matrix.flatten()]))

    def by_slot(self, flat: Tensor) -> Tensor:
        vector, matrix = flat.chunk(2, dim=-1)
        return vector + self._matrix_share * matrix


class _Pusher(ClientTrainer):
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        slots, pushes = batch
        loss: Tensor = -(model()[slots] * pushes).mean()
        return loss


class Stage:
    """The run to audit, and where its canaries go. Nothing here depends on a coin.

    Attributes:
        reads_uploads: Whether the attacks see what each client sends, and not just the model's updates.
        per_run: The number of canaries in one run.
    """

    def __init__(self, privacy: Privacy, shape: RunShape, rows: Rows, *, most_per_run: int) -> None:
        # For what it tells of a run in public.
        plan = make_plan(_Board(_MATRIX_ROWS, 1.0), shape, privacy)
        assert isinstance(plan, PrivatePlan)
        self._plan, self._privacy, self._rows, self.secure = plan, privacy, rows, plan.shape.secure
        self._population, self._cohort, self._rounds = shape.population or 0, shape.cohort or 0, shape.rounds or 0
        self._batch, self._steps = rows.batching(0, rows.size)
        self._clips_mean = isinstance(privacy, CentralDP) and privacy.clip == "aggregate"
        self._per_client = min(rows.size, _MOST_IN_ONE_UPDATE)
        self.claim_covers_uploads = isinstance(privacy, (LocalDP, RecordDP))
        self.reads_uploads = self.claim_covers_uploads and self.secure is None
        # A clipped mean has room for only one canary to reach the sensitivity.
        room = 1 if self._clips_mean else _MOST_IN_ONE_RUN if self.reads_uploads else _MOST_IN_ONE_UPDATE
        self.per_run = min(most_per_run, room, min(self._population, self._cohort * self._rounds) * self._per_client)

    @property
    def seconds(self) -> float:
        """Roughly what one run takes on one core. It is a formula and no clock, so that a seed repeats an audit."""
        if self._plan.per_example:
            training = self._steps * (3e-3 + 1e-5 * self._batch)
        else:
            training = 25e-6 * (1 if self._clips_mean else self.per_run / self._population) + 2e-6
        encoding = 1e-4 * (self.secure is not None or self.claim_covers_uploads)
        listing = 2e-7 if self._plan.per_example else 1e-8
        return 6e-3 + self._population * listing + self._rounds * (3e-3 + self._cohort * (training + encoding))

    def drawn_share(self, sample_rate: float) -> float:
        """The share of canaries that secret sampling is expected to draw at least once."""
        chances = self._turns[:, : self.per_run].sum(0) * self._steps
        return float(1 - ((1 - sample_rate) ** chances).mean())

    @cached_property
    def _hosts(self) -> Positions:
        """The clients that hold canaries. Those that a rotation takes first have the most turns."""
        count = math.ceil(self.per_run / self._per_client)
        if (rotation := self._plan.rotation) is None:
            return np.arange(count)
        first = (rotation.cohort(entry + 1) for entry in range(math.ceil(count / self._cohort)))
        return np.array(list(dict.fromkeys(client for cohort in first for client in cohort))[:count])

    @cached_property
    def _watched(self) -> tuple[Positions, Positions]:
        """The host and the slot of each canary, and then of each control."""
        canary_ids, control_ids = np.arange(self.per_run), np.arange(_CONTROLS)
        hosts = np.append(canary_ids // self._per_client, control_ids % len(self._hosts))
        if self.reads_uploads:
            return hosts, np.append(canary_ids % self._per_client, self._per_client + control_ids // len(self._hosts))
        return hosts, np.arange(len(hosts))

    @cached_property
    def _turns(self) -> NDArray[np.bool_]:
        """`[rounds, canaries + controls]`: where the host may take part, as far as that is public."""
        hosts = self._hosts[self._watched[0]]
        if (rotation := self._plan.rotation) is None:
            return np.ones((self._rounds, len(hosts)), bool)
        return np.stack([np.isin(hosts, rotation.cohort(entry + 1)) for entry in range(self._rounds)])

    def _session(self, board: _Board, clients: list[Data], privacy: Privacy, **more: Any) -> Session:
        return Session(
            board,
            _Pusher(lr=1.0, batch_size=self._rows.batch_size, epochs=self._rows.epochs),
            clients,
            rounds=self._rounds,
            clients_per_round=self._cohort,
            privacy=privacy,
            # Masks cancel exactly, so they would only cost time.
            secure_aggregation=self.secure and replace(self.secure, masks=False),
            seed=0,
            progress=False,
            distributed=False,
            **more,
        )

    def _clients(self, table: TensorDataset) -> list[Data]:
        """The table has a row for each canary, and a last one that fills all other places."""
        filler = self.per_run
        takes_part = self._clips_mean or self._plan.per_example
        clients: list[Data] = [Subset(table, [filler] * self._rows.size) if takes_part else []] * self._population
        for position, host in enumerate(self._hosts):
            own = list(range(filler)[position * self._per_client : (position + 1) * self._per_client])
            clients[host] = Subset(table, own + [filler] * (self._rows.size - len(own)))
        return clients

    def _pushes(self, coins: Coins, numbers: Positions, signs: Reals) -> Reals:
        """`[rounds, canaries + 1]`: what the table holds in each round, in clip norms."""
        if self._clips_mean:
            # All other clients pull the mean to one side of the ball, and the canary swings it to the other.
            return np.hstack([100 * self._cohort * coins * signs, -10 * signs])
        replaced = isinstance(self._privacy, LocalDP) and self._privacy.adjacency == "replace"
        # The secure sum of these modes has room for a cohort's updates and noise, and loses a push that overflows.
        folds = self.secure and isinstance(self._privacy, (CentralDP, LocalDP))
        sizes = self._cohort * np.array([1, 10] if self.claim_covers_uploads else [1]) if folds else _STRENGTHS
        strengths = np.where(coins, 1, -1 if replaced else 0) * sizes[numbers % len(sizes)]
        return np.hstack([strengths * signs, np.zeros((self._rounds, 1))])

    def run(self, number: int, coins: Coins, seed: int | None) -> tuple[Reals, Reals, PrivacyReport]:
        """Train once. Returns the two arguments of `attacks.scores`, and what the session claims."""
        count, turns, (hosts, slots) = self.per_run, self._turns, self._watched
        numbers, earlier = number * count + np.arange(count), turns.cumsum(0) - 1
        # Half of the canaries change direction at each turn: a steady push would hide behind noise that repeats.
        signs = np.where(numbers % 2, (-1.0) ** earlier[:, :count], 1.0)
        pushes = torch.from_numpy(self._pushes(coins, numbers, signs))
        table = TensorDataset(torch.from_numpy(np.append(slots[:count], 0)), torch.zeros(count + 1))
        # HOSVD may erase the matrix, so most of a push then goes to the vector.
        share = 1 / 3 if isinstance(self._privacy, CentralDP) and self._privacy.hosvd else 1.0
        board = _Board(math.ceil((slots.max() + 1) / _MATRIX_ROWS) * _MATRIX_ROWS, share)
        seen = np.zeros(turns.shape)

        def read_uploads(updates: Tensor, weights: Tensor) -> Tensor:
            assert self._plan.rotation is not None
            cohort, now = self._plan.rotation.cohort(session.round + 1), turns[session.round]
            # Rows come in the order of the roster. They cannot be matched to clients if one has overflowed.
            if len(updates) == len(cohort):
                senders = np.searchsorted(cohort, self._hosts[hosts[now]])
                seen[session.round, now] = board.by_slot(updates).numpy()[senders, slots[now]]
            return torch.zeros_like(updates[0])

        privacy, rule = replace(self._privacy, seed=seed), read_uploads if self.reads_uploads else None
        session = self._session(board, self._clients(table), privacy, aggregation=rule)
        for step in range(self._rounds):
            # A clip norm that adapts is released with the models, so the canaries may follow it.
            clip_norm = (
                privacy.clip_norm if isinstance(privacy.clip_norm, float) else session.privacy_report().clip_norm
            )
            assert clip_norm is not None
            table.tensors[1].copy_(pushes[step] * clip_norm)
            session.step()
            if not self.reads_uploads:
                seen[step] = board().detach().numpy()[slots].astype(float) / clip_norm
                # From zero, the weights are the next update to full precision.
                for parameter in board.parameters():
                    nn.init.zeros_(parameter)
        signals = signs * turns[:, :count]
        if self.reads_uploads:
            # Line clients up by their own turns, so that the controls show how one client's noise is correlated.
            order = np.argsort(~turns, axis=0, kind="stable")[: earlier.max() + 1]
            seen, signals = np.take_along_axis(seen, order, 0), np.take_along_axis(signals, order[:, :count], 0)
        elif isinstance(plan := self._plan, CorrelatedPlan):
            # The controls are too few to learn this correlation, and its parameters are public.
            seen, signals = decorrelated(plan.parameters, seen), decorrelated(plan.parameters, signals)
        return seen, signals, session.privacy_report()
