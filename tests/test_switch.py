import math

import pytest
import torch
from support import Point, close, flat, push_session, pushing, toy_privacy

import feddl_torch as fdl

pytestmark = toy_privacy


def session(**options):
    return push_session([pushing([4, 0], 3), pushing([0, 16])], **options)


def switched_on(made=None, **options):
    made = made or session(rounds=2)
    made.DIFFERENTIAL_PRIVACY = True
    made.DP_OPTIONS = options
    return made


def test_dp_is_off_unless_asked_for():
    plain = session()
    assert (plain.DIFFERENTIAL_PRIVACY, plain.run()[0].epsilon, plain.epsilon) == (False, math.inf, math.inf)
    close(plain.model.w, [3, 4])
    assert "off" in str(plain.privacy_report())


def test_the_switch_averages_then_clips():
    private = switched_on(C=2.5, noiseStd=0)
    assert private.step().epsilon == math.inf
    close(private.model.w, [1.5, 2])


def test_the_defaults_and_their_true_epsilon():
    private = push_session([pushing([0, 0])] * 1000, rounds=100, clients_per_round=100)
    private.DIFFERENTIAL_PRIVACY = True
    defaults = {"C": 1.0, "noiseStd": 0.5, "useSvd": False, "truncationRank": 8, "unfoldMode": 0, "seed": None}
    assert defaults == private.DP_OPTIONS
    private.run()
    report = private.privacy_report()
    assert (report.epsilon, report.noise_multiplier) == (pytest.approx(193.04295755), 0.25)
    assert "clip='client') would have spent only 0.06621" in report.notes[0]


def test_every_field_reaches_central_dp():
    class Matrix(Point):
        def __init__(self):
            super().__init__((6, 4, 5))

    clients = [torch.utils.data.TensorDataset(torch.randn(1, 6, 4, 5))]
    privacy = fdl.CentralDP(clip="aggregate", clip_norm=2, noise_std=0.01, hosvd=fdl.HOSVD(rank=2, mode=1), seed=42)
    options = {"C": 2, "noiseStd": 0.01, "useSvd": True, "truncationRank": 2, "unfoldMode": 1, "seed": 42}

    def run(made):
        made.run()
        return flat(made.model)

    def by_switch(**changes):
        return run(switched_on(push_session(clients, model=Matrix()), **options | changes))

    expected = run(push_session(clients, model=Matrix(), privacy=privacy))
    assert torch.equal(by_switch(), expected)
    for change in ({"useSvd": False}, {"truncationRank": 1}, {"unfoldMode": 0}, {"seed": 43}):
        assert not torch.equal(by_switch(**change), expected)


def test_an_item_takes_effect_before_training_even_after_a_look_at_the_report():
    private = switched_on(noiseStd=0)
    assert private.privacy_report().clip_norm == 1
    private.DP_OPTIONS["C"] = 2
    private.step()
    close(private.model.w, [1.2, 1.6])


@pytest.mark.parametrize(
    "name", ["DIFFERENTIAL_PRIVCY", "differential_privacy", "_DP_OPTIONS", "DP_OPTION", "privacy", "rounds", "epsilon"]
)
def test_any_other_attribute_is_refused(name):
    with pytest.raises(AttributeError, match="cannot be set") as raised:
        setattr(session(), name, True)
    assert isinstance(raised.value, fdl.FedDLError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noisestd": 1}, "did you mean noiseStd"),
        ({"C": -1}, "C must be"),
        ({"noiseStd": math.nan}, "noiseStd must be"),
        ({"useSvd": "false"}, "useSvd must be"),
        ({"truncationRank": 0}, "truncationRank must be"),
        ({"unfoldMode": -1}, "unfoldMode must be"),
        ({"seed": 1.5}, "seed must be"),
    ],
)
def test_bad_options_are_refused_whole_or_one_by_one(options, message):
    private = switched_on()
    with pytest.raises(fdl.SettingError, match=message):
        private.DP_OPTIONS = options
    with pytest.raises(fdl.SettingError, match=message):
        private.DP_OPTIONS.update(options)


@pytest.mark.parametrize("value", ["false", 1, None])
def test_the_switch_is_a_bool(value):
    with pytest.raises(fdl.SettingError, match="True or False"):
        session().DIFFERENTIAL_PRIVACY = value


def test_options_without_the_switch_do_not_train():
    forgetful = session()
    forgetful.DP_OPTIONS["C"] = 1.0
    with pytest.raises(fdl.SettingError, match="DIFFERENTIAL_PRIVACY is not"):
        forgetful.run()
    assert not forgetful.model.w.any()
    forgetful.DIFFERENTIAL_PRIVACY = False
    assert forgetful.run()[0].epsilon == math.inf


@pytest.mark.parametrize(
    ("name", "value"), [("DIFFERENTIAL_PRIVACY", True), ("DIFFERENTIAL_PRIVACY", False), ("DP_OPTIONS", {})]
)
def test_the_switch_and_privacy_exclude_each_other(name, value):
    with pytest.raises(fdl.SettingError, match="together with privacy="):
        setattr(session(privacy=fdl.CentralDP(clip_norm=1, epsilon=1)), name, value)


def test_nothing_changes_once_training_has_begun():
    plain, private = session(rounds=2), switched_on(C=2)
    plain.step(), private.step()
    for change in (
        lambda: setattr(plain, "DIFFERENTIAL_PRIVACY", True),
        lambda: setattr(private, "DIFFERENTIAL_PRIVACY", False),
        lambda: setattr(private, "DP_OPTIONS", {}),
        lambda: private.DP_OPTIONS.update(C=3),
    ):
        with pytest.raises(fdl.SettingError, match="once training has begun"):
            change()
    switched_on(private, C=2).step()
    assert private.privacy_report().rounds == 2


def test_a_switch_on_the_class_is_refused():
    class Private(fdl.Session):
        DIFFERENTIAL_PRIVACY = True

    with pytest.raises(fdl.SettingError, match="not on its class"):
        Private(Point(), fdl.ClientTrainer(), [pushing([0, 0])], rounds=1).run()
