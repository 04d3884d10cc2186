"""Whether enough sites are there. A round is charged whoever answers, so an outage must not use up the run."""

import math
import time
from collections.abc import Collection, Sequence

from feddl_torch.errors import NetworkError, SettingError, WarnOnce
from feddl_torch.network.hub import Hub, Seat
from feddl_torch.network.options import Options
from feddl_torch.secagg import SumTerms

_MOST_FRUITLESS_ROUNDS = 3
_WHY = {
    "model": "its model or frozen weights differ",
    "privacy": "its privacy settings or budget do not allow this run",
    "stopped": "it has left, after an error or an interrupt that its own output shows",
    "protocol": "it speaks another version of the protocol",
}


class Attendance:
    """Waits for sites before a round, and counts who answered after it.

    Attributes:
        fruitless: The rounds in a row in which no update has counted.
    """

    def __init__(self, hub: Hub, options: Options) -> None:
        self._hub, self._options = hub, options
        self._warn_once = WarnOnce()
        self._gathered = False
        self.fruitless = 0

    def wait(self, terms: SumTerms | None, round: int) -> None:
        """Return when the round after this one is worth charging."""
        hub, options, began = self._hub, self._options, time.monotonic()
        self._refuse_fruitless_run()
        share = terms.min_survivors / terms.cohort if terms else 0.5
        needed = options.min_sites or math.ceil(share * len(hub.sites) - 1e-9)
        while not hub.closing:
            enrolled, waited = hub.enrolled(), time.monotonic() - began
            absent = [site for site in enrolled if not hub.online(site)]
            for site in absent:
                if site.reason in _WHY:
                    self._warn_once(f"{site.name} {site.reason}", f"{site.name} stays out, as {_WHY[site.reason]}.")
            enough = len(enrolled) - len(absent) >= needed
            if enough and (self._gathered or not absent or waited > min(options.deadline, options.wait)):
                self._gathered = True
                return
            if len(enrolled) < needed:
                raise NetworkError(f"{needed} sites must be online, and all but {len(enrolled)} are revoked")
            wanted = (
                "the first round waits for all sites"
                if enough
                else f"{needed} of {len(hub.sites)} sites must be online"
            )
            lacking = f"{wanted}, and {_some(absent)} absent"
            if waited > options.wait:
                raise NetworkError(f"{lacking} after {options.wait:g} seconds. No round was lost; run again to go on")
            if waited > options.patience:
                self._warn_once(f"waiting {round}", f"Waiting: {lacking}.")
            time.sleep(0.02)
        raise SettingError("the sites have been sent the final model; to train for longer, raise rounds")

    def _refuse_fruitless_run(self) -> None:
        if self.fruitless >= _MOST_FRUITLESS_ROUNDS:
            self.fruitless = 0
            raise NetworkError(
                f"no update has counted for {_MOST_FRUITLESS_ROUNDS} rounds in a row. If sites need more than "
                f"deadline={self._options.deadline:g} seconds, raise it; or see `feddl status`. Then run again to go on"
            )

    def count(self, round: int, cohort: Sequence[int], answered: Collection[int], *, may_name: bool) -> None:
        drawn = [self._hub.sites[client] for client in cohort]
        for site in drawn:
            site.answered, site.missed = site.answered + (site.id in answered), site.missed + (site.id not in answered)
        if may_name and (missing := [site for site in drawn if site.id not in answered]):
            self._warn_once(
                "missed", f"In round {round}, {_some(missing)} left out. `feddl status` counts later dropouts."
            )


def _some(sites: Sequence[Seat]) -> str:
    more = f" and {len(sites) - 5} more" if len(sites) > 5 else ""
    return f"{', '.join(site.name for site in sites[:5])}{more} {'is' if len(sites) == 1 else 'are'}"
