"""Run folders as one HTML page.

Users' text reaches only the template, which escapes it. A picture holds lines and numbers, and its title and legend
are HTML, since matplotlib would interpret a name and may have no font for it.
"""

import base64
import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from feddl_torch.errors import FedDLWarning, warn
from feddl_torch.privacy.report import PrivacyReport, rounded_up
from feddl_torch.report.plot import Curve, draw, drawable, report_extra, round_panels
from feddl_torch.storage.describing import Plain
from feddl_torch.storage.saved import SavedRun, read_run

# Each is dark enough for a white number on it. Dashes tell lines apart in a black and white print too.
_COLOURS = ("#0b62a8", "#c2500a", "#14794f", "#a83a8c", "#4a4a4a", "#8a6d00", "#6244c5")
_DASHES = ((), (4, 1.5), (1, 1.5), (5, 1.5, 1, 1.5))
_HIDDEN = re.compile("(hidden|list|mapping) [0-9a-f]{16}")
_WEAK_EPSILON = 10
_WIDEST_LINEAR_RANGE = 1000


@dataclass(frozen=True, eq=False)
class _Run:
    """What the page shows of a run. It leaves out the checkpoint, so that many large models fit in memory.

    Attributes:
        guarantee: The report, if it promises anything.
        cautions: Each has a short title and its explanation.
        curves: By the page's group of charts, and by name.
    """

    number: int
    name: str
    settings: dict[str, Plain]
    report: PrivacyReport | None
    guarantee: PrivacyReport | None
    cautions: list[tuple[str, str]]
    curves: dict[tuple[str, str], Curve]

    @property
    def colour(self) -> str:
        return _COLOURS[(self.number - 1) % len(_COLOURS)]

    @property
    def dashes(self) -> tuple[float, ...]:
        return _DASHES[(self.number - 1) % len(_DASHES)]

    @property
    def protects(self) -> bool:
        return self.guarantee is not None and self.guarantee.secret_randomness

    @property
    def factor(self) -> str | None:
        """e^epsilon, where that is small enough to mean something."""
        report = self.guarantee
        return rounded_up(math.exp(report.epsilon)) if report and report.epsilon <= _WEAK_EPSILON else None


def render_page(folders: Sequence[Path]) -> str:
    with report_extra("jinja2"):
        import jinja2
    # A folder that is named twice is one run.
    places = {folder.expanduser().resolve(): folder for folder in folders}
    runs = [
        _read(folder, number, _short_name(place, list(places)))
        for number, (place, folder) in enumerate(places.items(), 1)
    ]
    charts: dict[str, dict[str, dict[_Run, Curve]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        for (group, name), curve in run.curves.items():
            charts[group][name][run] = curve
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(rounded_up=rounded_up, picture=_picture)
    environment.tests.update(drawable=drawable)
    template = environment.from_string((files(__package__) / "page.html.jinja").read_text(encoding="utf-8"))
    return template.render(runs=runs, charts=dict(charts), settings=_settings(runs))


def _short_name(place: Path, places: Sequence[Path]) -> str:
    """The shortest end of the path that no other has. The rest would tell a reader only about the user's machine."""
    depth = 1
    while any(other != place and other.parts[-depth:] == place.parts[-depth:] for other in places):
        depth += 1
    return str(Path(*place.parts[-depth:]))


def _read(folder: Path, number: int, name: str) -> _Run:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FedDLWarning)
        saved = read_run(folder)
    report = saved.privacy_report()
    guarantee = report if report and math.isfinite(report.epsilon) else None
    cautions = list(_cautions(saved, report))
    for damage in (str(warning.message) for warning in caught if warning.category is FedDLWarning):
        warn(damage)
        cautions.append(("Damaged history", "Some rounds have lost their metrics, and show the latest epsilon."))
    curves: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for record in saved.history:
        if guarantee:
            curves["epsilon", "epsilon"][record.round] = record.epsilon
        for metric, value in record.metrics.items():
            curves["validation" if metric.startswith("validation_") else "test", metric][record.round] = value
        for figure, value in record.private_metrics.items():
            # Without secret noise, nothing covers them.
            covered = guarantee and guarantee.secret_randomness
            curves["private" if covered else "diagnostics", figure][record.round] = value
        for figure, value in record.diagnostics.items():
            curves["diagnostics", figure][record.round] = value
    return _Run(number, name, _in_effect(saved.identity.settings, report), report, guarantee, cautions, dict(curves))


def _in_effect(settings: dict[str, Plain], report: PrivacyReport | None) -> dict[str, Plain]:
    """The settings, with what the run chose for those that were left to it."""
    clips_clients = settings["privacy"] not in (None, "RecordDP") and settings.get("privacy.clip") != "aggregate"
    chosen = {
        "weighting": "uniform" if clips_clients else "examples",
        "privacy.accountant": "rdp",
        "privacy.sampling": ("poisson" if report.sample_rate < 1 else "rotate") if report else None,
    }
    return {name: chosen.get(name) if value is None else value for name, value in settings.items()}


def _cautions(saved: SavedRun, report: PrivacyReport | None) -> Iterator[tuple[str, str]]:
    settings = saved.identity.settings
    finished, charged, planned = len(saved.history), len(saved.ledger.entries), settings.get("rounds")
    private = bool(report and report.mechanism)
    if report and private and not report.secret_randomness:
        yield "For simulation only", "The run had a privacy seed, and anyone who knows it can remove the noise."
    if private and settings.get("secure_aggregation.masks") is False:
        yield "Secure aggregation simulated", "The run skipped the masks, so the server could see each update."
    if report and _WEAK_EPSILON < report.epsilon < math.inf:
        yield "Weak guarantee", f"An epsilon above {_WEAK_EPSILON} promises little by itself."
    if isinstance(planned, int) and 0 < finished < planned:
        # Correlated noise is paid for in round 1.
        grows = private and charged < planned and not saved.noise_parameters()
        growth = " Epsilon is what has been spent so far, and further rounds add to it." if grows else ""
        yield "Unfinished", f"It has finished {finished:,} of {planned:,} planned rounds.{growth}"
    if aborted := sum(record.aborted for record in saved.history):
        cost = " They stay charged, and epsilon includes them." if private else ""
        yield "Aborted rounds", f"In {aborted:,} round(s) too few clients finished, and the model did not change.{cost}"
    if charged > finished:
        cost = "Epsilon includes them." if report else "That privacy stays spent, and a resumed run counts it."
        yield "Charged without a result", f"{charged - finished:,} round(s) began and released no model. {cost}"
    if saved.ledger.torn:
        cost = "Epsilon includes the most that it can have cost." if report else "A resumed run counts it."
        if report and settings["privacy"] == "RecordDP" and not settings["privacy.epsilon"]:
            cost = "The folder cannot tell its cost, so epsilon may be too low. Resume the run, and report again."
        yield "Incomplete charge", f"The ledger's last line is torn, and that round counts as spent. {cost}"


def _settings(runs: Sequence[_Run]) -> dict[str, dict[str | None, list[_Run]]]:
    """The runs that have each value of each setting. Those in which it is not set are under `None`."""
    # A short secret could be found from its digest.
    hidden = {name for run in runs for name, value in run.settings.items() if _HIDDEN.search(str(value))}
    table: dict[str, dict[str | None, list[_Run]]] = {
        name: {} for run in runs for name in run.settings if name not in hidden
    }
    for name, values in table.items():
        for run in runs:
            value = run.settings.get(name)
            values.setdefault(None if value is None else str(value), []).append(run)
    # A part of a setting goes beside the whole, even if only a later run has it.
    wholes = [name.split(".")[0] for name in table]
    return dict(sorted(table.items(), key=lambda row: wholes.index(row[0].split(".")[0])))


def _picture(curves: dict[_Run, Curve], from_zero: bool) -> str | None:
    """A chart as a data URL, if it has anything to show."""
    values = [value for curve in curves.values() for value in curve.values() if drawable(value)]
    if not values:
        return None
    figure, (panel,) = round_panels(1, (4.4, 2.8))
    for run, curve in curves.items():
        draw(panel, curve, color=run.colour, linestyle=(0, run.dashes))
    low, high = min(values), max(values)
    # One run that diverges would otherwise flatten all the others.
    if low > 0 and high > _WIDEST_LINEAR_RANGE * max(low, 1) and drawable(high / low):
        panel.set(yscale="log", ylabel="log scale")
    elif from_zero:
        panel.set_ylim(0, 1.05 * high or 1)
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(svg := io.BytesIO(), format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
