"""`feddl report`, checked on the page as a browser would parse it."""

import base64
import math
import re
import shutil
import sys
from html.parser import HTMLParser
from unittest import mock
from xml.etree import ElementTree

import pytest
from support import Push, push_session, pushing, toy_privacy

import feddl_torch as fdl
from feddl_torch.cli import main
from feddl_torch.privacy.report import rounded_up
from feddl_torch.report.plot import draw, round_panels
from feddl_torch.storage.folder import RunFolder

pytestmark = toy_privacy
CLIENTS = [pushing([1, 0])] * 9
NASTY = "_<img src=x onerror='a()'> \"$\\frac{$\" &amp; {{ 1 }} 病院 مستشفى"


class Page(HTMLParser):
    """Builds a tree, and fails if a tag is closed out of turn."""

    def __init__(self, path):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self.builder.close()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)

    def texts(self, path):
        return [" ".join("".join(found.itertext()).split()) for found in self.root.iterfind(f".//{path}")]

    def text(self, id):
        (text,) = self.texts(f"*[@id='{id}']")
        return text

    def pictures(self):
        return [base64.b64decode(image.get("src").split(",")[1]).decode() for image in self.root.iter("img")]


class Scored(Push):
    """Evaluates to the listed values, one for each round."""

    def evaluate(self, model, data):
        return {name: values[self.context.round - 1] for name, values in self._scores.items()}


def start(folder, *, rounds=2, noise=3.0, privacy_seed=None, scores=None, label=None, **options):
    trainer = Scored(lr=1.0, batch_size=None)
    trainer._scores, trainer.label = scores, label
    privacy = None if noise is None else fdl.CentralDP(clip_norm=1.0, noise_multiplier=noise, seed=privacy_seed)
    options = {"test_data": CLIENTS[0] if scores else None, "diagnostics": False, "engine": "sequential", **options}
    return push_session(CLIENTS, trainer=trainer, rounds=rounds, privacy=privacy, run_dir=folder, **options)


def crash(session):
    with mock.patch.object(RunFolder, "commit", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        session.step()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Run the command, and give its page or its error."""
    monkeypatch.chdir(tmp_path)

    def report(*arguments):
        monkeypatch.setattr(sys, "argv", ["feddl", "report", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or Page(tmp_path / "report.html")

    return report


def test_the_page_leads_with_the_runs_own_guarantee_and_changes_no_file(report, tmp_path):
    session = start("run", noise=2.5)
    session.run()
    before, guarantee = contents(tmp_path / "run"), session.privacy_report()
    page, shown = report("run"), rounded_up(session.epsilon)
    assert shown != f"{session.epsilon:.4g}", "this noise must tell rounding up from rounding"
    assert page.text("run-1").startswith(f"run epsilon = {shown} at delta = 1e-05 On the terms below")
    assert f"at most {rounded_up(math.exp(session.epsilon))} times as likely" in page.text("run-1")
    assert page.texts("article//td") == [text for _, text in guarantee.rows()]
    assert f"{shown} at round 2" in page.text("epsilon")
    assert page.texts("p[@class='caution']") == []
    assert "This page shows none" in page.text("limits")
    assert contents(tmp_path / "run") == before


def test_users_text_stays_text_and_the_page_loads_nothing(report):
    metric, label = f"{NASTY}</figcaption>", "<td><script>a('&amp;')<img>"
    start(NASTY, noise=None, scores={metric: [1, 2]}, label=label).run()
    page = report(NASTY)
    assert page.texts("title") == [f"Privacy report: {NASTY}"]
    assert page.texts("article/h3") == page.texts("figure//th") == [NASTY]
    assert page.texts("figcaption") == [metric]
    assert label in page.texts("td//bdi")
    (image,) = page.root.iter("img")
    assert (set(image.attrib), image.get("alt")) == ({"alt", "src"}, f"{metric} by round")
    links = [element.get(name) for element in page.root.iter() for name in ("src", "href") if element.get(name)]
    assert all(link.startswith(("#", "data:")) for link in links)
    assert page.texts("script") == []
    assert not re.search(r"url\(|@import", page.texts("style")[0])


def test_a_dozen_runs_are_told_apart_and_their_differences_come_first(report):
    start("0/run", noise=None, scores={"loss": [2, 1]}).run()
    start("1/run", noise=None, scores={"f1": [0, 0.5]}, label="other").run()
    for number in range(2, 12):
        shutil.copytree("0/run", f"{number}/run")
    names = [f"{number}/run" for number in range(12)]
    page = report(*names, "0/../1/run")
    assert page.texts("article/h3/bdi") == names
    assert page.texts("figcaption") == ["loss", "f1"]
    assert page.texts("figure[2]//tr") == ["2 1/run 0.5 at round 2"]
    swatches = [(path.get("stroke"), path.get("stroke-dasharray")) for path in page.root.iter("path")]
    assert len(set(swatches)) == 12
    assert all(colour in page.pictures()[0] for colour, _ in swatches[:11])
    assert page.texts("table[@class='settings']")[0] == "trainer.label default 1 3 4 5 6 7 8 9 10 11 12 other 2"
    assert "trainer.lr 1.0" in page.text("same")
    assert page.texts("p[@class='caution']")[0].startswith("Runs on the same data add up")


def test_the_settings_are_those_in_effect_and_hold_no_digest_of_a_secret(report):
    start("sampled", clients_per_round=3, seed=1234).run()
    start("secure", clients_per_round=3, secure_aggregation=fdl.SecureAggregation(masks=False)).run()
    start("plain", noise=None, label=["a long text that may hold anything at all"]).run()
    page = report("sampled", "secure", "plain")
    assert set(page.texts("table[@class='settings']/tr")) >= {
        "privacy.accountant rdp 1 2 default 3",
        "privacy.sampling poisson 1 rotate 2 default 3",
        "weighting uniform 1 2 examples 3",
    }
    assert "hidden" not in page.texts("body")[0]


def test_runs_that_protect_nobody_say_so(report):
    start("off", noise=None).run()
    start("noiseless", noise=0.0).run()
    start("seeded", privacy_seed=987654321).run()
    crash(start("none"))
    page = report("off", "noiseless", "seeded", "none")
    assert "No guarantee: differential privacy is off The model may reveal" in page.text("run-1")
    assert "No guarantee: epsilon is infinite The model may reveal" in page.text("run-2")
    assert "(for simulation only) For simulation only." in page.text("run-3")
    assert re.search(r"No finished round .* 1 round\(s\) began and released no model. That", page.text("run-4"))
    assert page.texts("tbody/tr/td[2]") == [""] * 4
    assert page.texts("section[@id='epsilon']//th//bdi") == ["seeded"]
    assert "987654321" not in page.texts("body")[0]


def test_charges_that_released_nothing_are_in_the_epsilon(report):
    session = start("run", rounds=5)
    first = session.step()
    crash(session)
    page, spent = report("run"), rounded_up(session.epsilon)
    assert f"epsilon = {spent} " in page.text("run-1")
    assert f"{rounded_up(first.epsilon)} at round 1 {spent} with later charges" in page.text("epsilon")
    assert page.texts("article/p[@class='caution']/b") == ["Unfinished.", "Charged without a result."]
    assert "1 of 5 planned rounds" in page.text("run-1")


@pytest.mark.filterwarnings("ignore:Resuming after a crash")
@pytest.mark.parametrize(
    ("privacy", "rounds_done", "caution"),
    [
        (fdl.CentralDP(clip_norm=1, noise_multiplier=3), 1, "the most that it can have cost"),
        (fdl.CentralDP(clip_norm=1, epsilon=2), 4, "the most that it can have cost"),
        (fdl.CentralDP(clip_norm=1, noise_multiplier=3, correlated=fdl.BLT(), seed=0), 1, "the most"),
        (fdl.LocalDP(clip_norm=1, noise_multiplier=3), 3, "the most that it can have cost"),
        (fdl.RecordDP(clip_norm=1, epsilon=2), 1, "the most that it can have cost"),
        (fdl.RecordDP(clip_norm=1, noise_multiplier=3), 3, "cannot tell its cost"),
    ],
)
def test_a_torn_ledger_line_costs_what_a_resume_charges(report, tmp_path, privacy, rounds_done, caution):
    def opened():
        return push_session(CLIENTS, rounds=4, clients_per_round=3, privacy=privacy, run_dir="run")

    session = opened()
    for _ in range(rounds_done):
        session.step()
    with (tmp_path / "run" / "ledger.jsonl").open("a") as ledger:
        ledger.write('{"charges": [')
    text, resumed = report("run").text("run-1"), opened().epsilon
    assert resumed <= float(re.search(r"epsilon = (\S+)", text)[1]) < 1.002 * resumed
    assert re.search(f"Incomplete charge.*{caution}", text)


@pytest.mark.filterwarnings("ignore:A round was aborted")
def test_aborted_rounds_skipped_masks_and_a_large_epsilon_are_flagged(report):
    start("run", noise=0.1, secure_aggregation=fdl.SecureAggregation(masks=False), dropout_rate=0.9, seed=0).run()
    text = report("run").text("run-1")
    assert "In 2 round(s) too few clients finished, and the model did not change. They stay charged" in text
    assert "Secure aggregation simulated." in text
    assert "Weak guarantee." in text
    assert "times as likely" not in text


def test_figures_outside_epsilon_are_set_apart(report):
    start("run", noise=None, scores={"f1": [0, 1]}, validation_clients=CLIENTS[:1], diagnostics=True).run()
    page = report("run")
    assert page.texts("section[@id='test']//figcaption") == ["f1"]
    assert page.texts("section[@id='validation']//figcaption") == ["validation_f1"]
    assert "cohort_size" in page.texts("section[@id='diagnostics']//figcaption")
    assert all("not covered by epsilon" in page.text(group) for group in ("validation", "diagnostics"))
    assert "This page shows some" in page.text("limits")


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_values_that_cannot_be_drawn_are_counted(report):
    scores = {"wild": [1, 1e30, 1e308, -math.inf], "never": [math.nan] * 4}
    start("run", noise=None, rounds=4, scores=scores).run()
    page = report("run")
    wild, never = page.texts("figure")
    assert re.search("2 not drawn.* -inf at round 4", wild)
    assert re.search("4 not drawn.* nan at round 4", never)
    (picture,) = page.pictures()
    assert "log scale" in picture


def test_a_long_curve_marks_only_the_points_that_no_line_shows():
    curve = dict.fromkeys(range(100_000), 1.0) | {6: math.nan, 8: math.inf}
    _, (panel,) = round_panels(1, (4, 3))
    draw(panel, curve)
    assert panel.lines[0].get_markevery().nonzero()[0].tolist() == [7]


@pytest.mark.filterwarnings("default:The history")
def test_a_damaged_history_is_flagged(report, tmp_path, capsys):
    start("run", noise=None).run()
    (tmp_path / "run" / "history.jsonl").write_text("")
    assert "Damaged history." in report("run").text("run-1")
    assert "Warning: The history in run has lost 1 rounds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run missing", "missing is not a run folder"),
        ("run/run.json", "is not a run folder"),
        ("run damaged", "the run in damaged cannot be opened"),
        ("run --output old.html", "already exists; name another --output, or add --overwrite"),
        ("run --output run/ledger.jsonl --overwrite", "ends in .html"),
        ("run --output missing/page.html", "page.html cannot be used"),
        ("run --output folder.html --overwrite", "folder.html cannot be used"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(report, tmp_path, arguments, message):
    start("run", noise=None, rounds=1).run()
    shutil.copytree("run", "damaged")
    (tmp_path / "damaged" / "run.json").write_text("[]")
    (tmp_path / "old.html").write_text("mine")
    (tmp_path / "folder.html").mkdir()
    before = contents(tmp_path)
    assert re.fullmatch(f"Error: .*{message}.*", report(*arguments.split()))
    assert contents(tmp_path) == before


def test_overwrite_replaces_the_page(report, tmp_path):
    start("run", noise=None).run()
    (tmp_path / "report.html").write_text("old")
    assert report("run", "--overwrite").texts("title") == ["Privacy report: run"]


@pytest.mark.parametrize("module", ["jinja2", "matplotlib.figure"])
def test_a_missing_extra_is_named(report, monkeypatch, module):
    start("run").run()
    monkeypatch.setitem(sys.modules, module, None)
    assert report("run").endswith(f"the extra `report` installs: pip install {module.split('.')[0]}")


def test_a_plot_of_a_history_names_what_is_wrong(tmp_path):
    history = [fdl.RoundRecord(round=1, epsilon=1.0, metrics={"accuracy": 0.5})]
    with pytest.raises(fdl.SettingError, match="a session's history, not Session"):
        fdl.plot_history(push_session([pushing([1, 0])]), tmp_path / "a.png")
    with pytest.raises(fdl.SettingError, match=r"'acuracy'\. The history's metrics: accuracy"):
        fdl.plot_history(history, tmp_path / "a.png", metric="acuracy")
    with pytest.raises(fdl.SettingError, match=r"a\.foo cannot be saved"):
        fdl.plot_history(history, tmp_path / "a.foo")
    with pytest.raises(fdl.StorageError, match="No such file"):
        fdl.plot_history(history, tmp_path / "missing" / "a.png")
    assert not list(tmp_path.iterdir())
