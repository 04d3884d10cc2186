"""`DIFFERENTIAL_PRIVACY` and `DP_OPTIONS`: another spelling of `CentralDP(clip="aggregate")`."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from feddl_torch import checks
from feddl_torch.errors import SettingError, UnknownAttributeError
from feddl_torch.privacy.settings import HOSVD, LARGEST_SCALE, SMALLEST_CLIP_NORM, CentralDP, Privacy

_SWITCHES = ("DIFFERENTIAL_PRIVACY", "DP_OPTIONS")
_DEFAULTS = {"C": 1.0, "noiseStd": 0.5, "useSvd": False, "truncationRank": 8, "unfoldMode": 0, "seed": None}


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise SettingError(f"DP_OPTIONS must be a dict, not {type(options).__name__}")
    for key in options:
        if key not in _DEFAULTS:
            raise SettingError(f"DP_OPTIONS has no field {key!r}; {checks.suggestion(str(key), _DEFAULTS)}")
    values = {**_DEFAULTS, **options}
    checks.number("DP_OPTIONS C", values["C"], low=SMALLEST_CLIP_NORM, high=LARGEST_SCALE)
    checks.number("DP_OPTIONS noiseStd", values["noiseStd"], high=LARGEST_SCALE)
    checks.flag("DP_OPTIONS useSvd", values["useSvd"])
    checks.integer("DP_OPTIONS truncationRank", values["truncationRank"])
    checks.optional_integer("DP_OPTIONS unfoldMode", values["unfoldMode"], low=0)
    checks.optional_integer("DP_OPTIONS seed", values["seed"], low=0)
    return values


class PrivacySwitch(MutableMapping[str, Any]):
    """A session's choice of privacy. As a mapping it is `DP_OPTIONS`, and every change takes effect or raises."""

    __slots__ = ("_enabled", "_explicit", "_locked", "_options", "_options_set")

    def __init__(self, explicit: Privacy | None) -> None:
        self._explicit = explicit
        self._enabled: bool | None = None
        self._options: dict[str, Any] = dict(_DEFAULTS) if explicit is None else {}
        self._options_set = False
        self._locked = False

    @property
    def enabled(self) -> bool:
        return self._explicit is not None or bool(self._enabled)

    def enable(self, value: bool) -> None:
        self._allow("DIFFERENTIAL_PRIVACY", changes=checks.flag("DIFFERENTIAL_PRIVACY", value) != self.enabled)
        self._enabled = value

    def replace(self, options: Mapping[str, Any]) -> None:
        values = _checked(options)
        self._allow("DP_OPTIONS", changes=values != self._options)
        self._options, self._options_set = values, self._options_set or not self._locked

    def lock(self) -> None:
        self._locked = True

    def _allow(self, name: str, *, changes: bool) -> None:
        if self._explicit is not None:
            raise SettingError(f"{name} cannot be used together with privacy=; keep one of them")
        if self._locked and changes:
            raise SettingError(f"{name} cannot change once training has begun or resumed; start a new run")

    def settings(self) -> Privacy | None:
        if self._options_set and self._enabled is None:
            raise SettingError("DP_OPTIONS is set but DIFFERENTIAL_PRIVACY is not; set it to True or False")
        if not self._enabled:
            return self._explicit
        return CentralDP(
            clip="aggregate",
            clip_norm=self["C"],
            noise_std=self["noiseStd"],
            hosvd=HOSVD(rank=self["truncationRank"], mode=self["unfoldMode"]) if self["useSvd"] else None,
            seed=self["seed"],
        )

    def __getitem__(self, key: str) -> Any:
        return self._options[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.replace({**self._options, key: value})

    def __delitem__(self, key: str) -> None:
        raise SettingError(f"DP_OPTIONS always has all of its fields; assign {key!r} instead of removing it")

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        # Whoever reads the seed in a log can remove the noise.
        hidden = {"seed": "hidden"} if self._options.get("seed") is not None else {}
        return repr({**self._options, **hidden})


class Switched:
    """The switch as a session's attributes, which are the only ones that can be set."""

    _switch: PrivacySwitch

    @property
    def DIFFERENTIAL_PRIVACY(self) -> bool:
        """Set it to `True` before training, for `CentralDP(clip="aggregate")` with the values of `DP_OPTIONS`."""
        return self._switch.enabled

    @DIFFERENTIAL_PRIVACY.setter
    def DIFFERENTIAL_PRIVACY(self, value: bool) -> None:
        self._switch.enable(value)

    @property
    def DP_OPTIONS(self) -> MutableMapping[str, Any]:
        """`C`, `noiseStd`, `useSvd`, `truncationRank`, `unfoldMode` and `seed`."""
        return self._switch

    @DP_OPTIONS.setter
    def DP_OPTIONS(self, options: Mapping[str, Any]) -> None:
        self._switch.replace(options)

    def __setattr__(self, name: str, value: object) -> None:
        # A misspelt switch would otherwise train without the privacy that it asks for.
        if name not in _SWITCHES and not (name.startswith("_") and name.islower()):
            raise UnknownAttributeError(f"{name} cannot be set on a Session; {checks.suggestion(name, _SWITCHES)}")
        super().__setattr__(name, value)

    def _wanted_privacy(self) -> Privacy | None:
        if not all(isinstance(getattr(type(self), name), property) for name in _SWITCHES):
            raise SettingError("set DIFFERENTIAL_PRIVACY and DP_OPTIONS on a session, not on its class")
        return self._switch.settings()
