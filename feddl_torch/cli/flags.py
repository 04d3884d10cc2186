"""Errors in the words that the user typed."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from feddl_torch.errors import SettingError


def naming_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the names of the command's parameters into its flags, where an error lists, sets or judges them."""
    names = "|".join(inspect.signature(command).parameters)
    mention = re.compile(rf"(?<![\w(-])({names})(?=[=,;]|$| (must|and|or|matter)\b)")

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except SettingError as error:
            raise SettingError(mention.sub(lambda name: f"--{name[0].replace('_', '-')}", str(error))) from None

    return run
