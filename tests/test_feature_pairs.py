"""Every pair of features trains, or is refused before round 1. The table in the docs says which."""

import itertools
import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from support import flat, labelled, mlp, toy_privacy
from torch import nn

import feddl_torch as fdl

pytestmark = [toy_privacy, pytest.mark.filterwarnings("ignore:Training clients one at a time")]


def privacy(mode, **settings):
    return {"privacy": partial(mode, clip_norm=1.0, epsilon=8.0, **settings)}


def passed_on(method):
    """An override that does what the default does."""
    return {f"trainer.{method}": lambda self, *args: getattr(fdl.ClientTrainer, method)(self, *args)}


FEATURES = {
    "`CentralDP`": privacy(fdl.CentralDP),
    '`clip="aggregate"`': privacy(fdl.CentralDP, clip="aggregate"),
    "`LocalDP`": privacy(fdl.LocalDP),
    "`DistributedDP`": privacy(fdl.DistributedDP),
    "`RecordDP`": privacy(fdl.RecordDP),
    "`DP_OPTIONS`": {"privacy": "switch"},
    '`CentralDP(sampling="poisson")`': privacy(fdl.CentralDP, sampling="poisson"),
    '`CentralDP(sampling="rotate", per_tensor=True, hosvd=...)`': privacy(
        fdl.CentralDP, sampling="rotate", per_tensor=True, hosvd=fdl.HOSVD()
    ),
    '`accountant="pld"`': {"privacy.accountant": "pld"},
    '`clip_norm="auto"`': {"privacy.clip_norm": "auto"},
    "`train_loss`": {"privacy.train_loss": fdl.PrivateMean(high=3)},
    "`correlated`": {"privacy.correlated": fdl.BLT()},
    "`secure_aggregation`": {"secure_aggregation": fdl.SecureAggregation()},
    '`engine="batched"`': {"engine": "batched"},
    '`engine="sequential"`': {"engine": "sequential"},
    "`aggregation`": {"aggregation": lambda updates, weights: updates.median(0).values},
    '`weighting="examples"`': {"weighting": "examples"},
    '`weighting="uniform"`': {"weighting": "uniform"},
    "`server_optimizer`": {"server_optimizer": torch.optim.Adam},
    "`server_schedule`": {"server_schedule": fdl.Schedule(rounds=1)},
    "`average_decay`": {"average_decay": 0.9},
    "`clients_per_round`": {"clients_per_round": 6},
    "`dropout_rate`": {"dropout_rate": 0.1},
    '`on_client_error="skip"`': {"on_client_error": "skip"},
    "`validation_clients`": {"validation_clients": labelled([3, 2])},
    "`diagnostics`": {"diagnostics": True},
    "own `loss`": passed_on("loss"),
    "own `optimizer`": {"trainer.optimizer": lambda self, parameters: torch.optim.Adam(parameters)},
    "own `collate`": passed_on("collate"),
    "own `batches`": passed_on("batches"),
    "own `train`": passed_on("train"),
    "own `delta`": passed_on("delta"),
    "BatchNorm": {"layer": lambda: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten())},
}
# Each of these is a form of a column's mode, and goes with what that does.
FORMS = {"`DP_OPTIONS`": '`clip="aggregate"`'} | {name: "`CentralDP`" for name in FEATURES if "CentralDP(" in name}
# Privacy settings are tried in each mode that has the keyword, and with other features under CentralDP.
SETTINGS = [name for name, options in FEATURES.items() if any(key.startswith("privacy.") for key in options)]
FORMS |= dict.fromkeys(SETTINGS, "`CentralDP`")
NO_KEYWORD = {("`DP_OPTIONS`", name) for name in SETTINGS}
NO_KEYWORD |= {(mode, "`correlated`") for mode in ("`LocalDP`", "`DistributedDP`", "`RecordDP`")}
PAIRS = [
    pair
    for pair in itertools.combinations(FEATURES, 2)
    if FEATURES[pair[0]].keys() != FEATURES[pair[1]].keys() and pair not in NO_KEYWORD
]


def documented():
    page = (Path(__file__).parents[1] / "docs" / "combinations.md").read_text(encoding="utf-8")
    cells = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        cells += [zip(header[1:], row[1:], itertools.repeat(row[0])) for row in rows]
    return page, {frozenset([column, row]) for column, cell, row in itertools.chain(*cells) if cell == "**no**"}


PAGE, REFUSED = documented()


def session_with(model, options):
    settings = {name.removeprefix("privacy."): options.pop(name) for name in list(options) if "privacy." in name}
    if settings or callable(options.get("privacy")):
        options["privacy"] = options.get("privacy", privacy(fdl.CentralDP)["privacy"])(**settings)
    methods = {name.removeprefix("trainer."): options.pop(name) for name in list(options) if "." in name}
    switch = options.get("privacy") == "switch" and options.pop("privacy")
    trainer = type("Trainer", (fdl.ClientTrainer,), methods)(batch_size=4)
    session = fdl.Session(model, trainer, labelled([4, 8] * 4), rounds=1, seed=1, **options)
    if switch:
        session.DIFFERENTIAL_PRIVACY = True
    return session


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_pair_trains_or_is_refused_before_round_one(first, second):
    options = FEATURES[first] | FEATURES[second]
    model, private = nn.Sequential(options.pop("layer", nn.Identity)(), mlp()), "privacy" in "".join(options)
    start, sessions = flat(model), []
    if {frozenset([first, second]), frozenset([FORMS.get(first), second])} & REFUSED:
        with pytest.raises(fdl.SettingError):
            sessions.append(session_with(model, options)) or sessions[0].run()
        assert torch.equal(flat(model), start)
        assert all(session._server.plan.report().rounds == 0 for session in sessions)
    else:
        (record,) = session_with(model, options).run()
        assert flat(model).isfinite().all()
        # A first round that finds its adaptive norm far too high leaves the model alone.
        assert not torch.equal(flat(model), start) or record.private_metrics["clipped_share"] < 0.5
        assert (0 < record.epsilon < math.inf) == private


def test_the_page_names_every_feature():
    assert [name for name in FEATURES if name not in " ".join(PAGE.split())] == []
