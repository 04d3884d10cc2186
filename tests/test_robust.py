"""The median and the trimmed mean, against NumPy and SciPy."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy import stats
from support import Point, Push, close, push_session, pushing
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch import robust

both_rules = pytest.mark.parametrize("rule", [fdl.median, fdl.TrimmedMean()], ids=["median", "trimmed"])


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 10, 99, 100])
def test_the_rules_match_numpy_and_scipy_whatever_the_weights(count, device):
    values = torch.cat([torch.randn(count, 20), torch.randint(3, (count, 20))], dim=1)
    updates, weights = values.to(device), 10 ** (6 * torch.rand(count, device=device))
    close(fdl.median(updates, weights), np.median(values.numpy(), axis=0))
    for share in (0, 0.1, 0.2, 0.49):
        close(fdl.TrimmedMean(share)(updates, weights), stats.trim_mean(values.numpy(), share))
    assert fdl.median(updates, weights).device == updates.device


def test_a_share_that_is_a_whole_count_drops_that_many():
    updates = torch.tensor([1e9] * 29 + [1.0] * 71)[:, None]
    assert fdl.TrimmedMean(0.29)(updates).tolist() == [1]


@pytest.mark.parametrize(("piece", "widths"), [(30, [5, 5, 3]), (2, [1] * 13)])
def test_columns_are_sorted_in_bounded_pieces(piece, widths, monkeypatch):
    seen, sort = [], robust._sorted_rows
    monkeypatch.setattr(robust, "_CPU_PIECE", piece)
    monkeypatch.setattr(robust, "_sorted_rows", lambda values: seen.append(len(values)) or sort(values))
    updates = torch.randn(6, 13)
    close(fdl.median(updates), np.median(updates.numpy(), axis=0))
    assert seen == widths


def test_torchs_sort_which_a_gpu_uses_gives_the_same(monkeypatch):
    updates = torch.randn(10, 7)
    expected = stats.trim_mean(updates.numpy(), 0.2)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    close(fdl.TrimmedMean()(updates), expected)


@pytest.mark.parametrize("shape", [(1, 9), (4, 9)])
def test_the_updates_are_left_as_they_were(shape):
    # Transposed, each column already lies in one run of memory, which a careless sort would reuse.
    updates = torch.randn(shape).T.requires_grad_()
    before = updates.detach().clone()
    fdl.median(updates)
    assert torch.equal(updates, before)


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 0.25), (torch.float16, 0.25), (torch.float64, 2**-40)])
def test_the_dtype_and_its_precision_are_kept(dtype, step, device):
    result = fdl.median(torch.tensor([[1], [1 + 2 * step]], dtype=dtype, device=device))
    assert (result.dtype, result.tolist()) == (dtype, [1 + step])


@both_rules
@pytest.mark.parametrize("poison", [1e30, -1e30, torch.inf, -torch.inf, torch.nan])
def test_a_fifth_of_the_rows_cannot_leave_the_honest_range(rule, poison, device):
    honest = 1 + torch.rand(8, 50, device=device)
    result = rule(torch.cat([torch.full((2, 50), poison, device=device), honest]))
    assert ((honest.amin(0) <= result) & (result <= honest.amax(0))).all()


@pytest.mark.parametrize(("rule", "expected"), [(fdl.median, [2, 20]), (fdl.TrimmedMean(), [3, 30])])
def test_a_session_withstands_a_client_that_claims_most_examples(rule, expected, engine, device):
    clients = [pushing([-1e6, -1e6], examples=100), *(pushing([x, 10 * x]) for x in (1, 2, 6, 7))]
    session = push_session(clients, aggregation=rule, engine=engine, device=device)
    session.run()
    close(session.model.w, expected)


@pytest.mark.parametrize(("frozen", "running_mean"), [(False, 200), (True, 0)])
def test_batchnorm_statistics_are_open_to_poison_unless_frozen(frozen, running_mean):
    class Normed(Push):
        def loss(self, model, batch):
            model.norm(batch[0])
            return super().loss(model, batch)

    model = Point(1)
    model.norm = nn.BatchNorm1d(1, momentum=1.0)
    model = fdl.fix_batchnorm(model, how="freeze") if frozen else model
    clients = [TensorDataset(torch.full((2, 1), value)) for value in (1.0, 2.0, 597.0)]
    push_session(clients, model=model, trainer=Normed(lr=1.0), aggregation=fdl.median).run()
    close(model.w, [2])
    close(model.norm.running_mean, [running_mean])


def test_the_share_can_be_read_but_not_changed():
    rule = fdl.TrimmedMean()
    assert dataclasses.asdict(rule) == {"share": 0.2}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.share = 0.1


@pytest.mark.parametrize("share", [-0.1, 0.51, 20, float("nan"), "0.2", None, False])
def test_a_bad_share_is_refused(share):
    with pytest.raises(fdl.SettingError, match=r"share must be a finite number from 0 to 0\.5"):
        fdl.TrimmedMean(share)


@both_rules
@pytest.mark.parametrize("updates", [torch.ones(3), torch.ones(0, 3), torch.ones(2, 3, dtype=torch.int64), [[1.0]]])
def test_bad_updates_are_refused(rule, updates):
    with pytest.raises(fdl.SettingError, match="updates must be"):
        rule(updates)
