"""Under DP, code that holds the global model cannot leave clients' data on it."""

import copy

import pytest
import torch
from support import labelled, toy_privacy
from torch import nn

import feddl_torch as fdl

pytestmark = [toy_privacy, pytest.mark.filterwarnings("ignore:Training clients one at a time")]

MODES = pytest.mark.parametrize("mode", [fdl.CentralDP, fdl.LocalDP, fdl.RecordDP])


class Observed(nn.Module):
    """Its hook is a closure over the original, so a copy's hook acts on the original too."""

    def __init__(self, observe, buffer_size=1, *, training=True):
        super().__init__()
        self.layer, self.seen, self.total = nn.Linear(6, 3), [], torch.zeros(1)
        self.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("largest", torch.zeros(buffer_size))

        def hook(layer, inputs):
            if layer.training == training:
                observe(self, inputs[0].detach().abs().max())

        self.layer.register_forward_pre_hook(hook)

    def forward(self, inputs):
        return self.layer(inputs)


def private(model, mode=fdl.CentralDP, **options):
    privacy = mode(clip_norm=1, noise_multiplier=1)
    return fdl.Session(model, fdl.ClientTrainer(), labelled([8] * 3), rounds=1, privacy=privacy, **options)


@MODES
@pytest.mark.parametrize(
    ("name", "observe"),
    [
        ("largest", lambda model, value: model.largest.copy_(value)),
        ("largest", lambda model, value: model.largest.data.copy_(value)),
        ("largest", lambda model, value: setattr(model, "largest", value)),
        ("largest", lambda model, value: model.largest.resize_(2).copy_(value)),
        ("frozen", lambda model, value: model.frozen.data.copy_(value)),
        ("total", lambda model, value: model.total.add_(value)),
        ("layer.bias", lambda model, value: model.layer.bias.data.fill_(value)),
    ],
)
def test_a_changed_tensor_is_put_back_and_refused_before_any_charge(mode, name, observe):
    model = Observed(observe)
    before, session = copy.deepcopy(model.state_dict()), private(model, mode)
    with pytest.raises(fdl.SettingError, match=f"changed '{name}' of the global model.*undone"):
        session.run()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (session.epsilon, float(model.total)) == (0, 0)


def test_a_tensor_that_is_too_large_to_keep_a_copy_of_condemns_the_model():
    with pytest.raises(fdl.SettingError, match="discard this model"):
        private(Observed(lambda model, value: model.largest.copy_(value), 2**22)).run()


def test_validation_clients_cannot_write_to_the_model_either():
    model = Observed(lambda model, value: model.largest.copy_(value), training=False)
    with pytest.raises(fdl.SettingError, match="changed 'largest'"):
        private(model, validation_clients=labelled([8])).run()
    assert not model.largest.any()


@MODES
def test_attributes_and_lists_are_put_back_and_the_run_goes_on(mode):
    def observe(model, value):
        model.last = value
        model.seen.append(value)

    model = Observed(observe)
    model.total.fill_(torch.nan)
    model.template = torch.empty(3, device="meta")
    with pytest.warns(fdl.FedDLWarning, match="changed Observed.*discarded"):
        assert len(private(model, mode).run()) == 1
    assert (hasattr(model, "last"), model.seen) == (False, [])
