"""An arm is the program with some changes, each applied from outside or by one of the program's own flags."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kperf.advice.remedies import catalog, for_trials

AS_WRITTEN = "as written"  # the name of the arm with no change


class Change(NamedTuple):
    remedy: str
    flags: tuple[str, ...] = ()  # added to the command line; with none, kperf applies the remedy from outside

    def __str__(self) -> str:
        return f"{self.remedy} ({' '.join(self.flags)})" if self.flags else self.remedy


Changes = tuple[Change, ...]


def name_of(arm: Changes) -> str:
    return " + ".join(map(str, arm)) or AS_WRITTEN


def remedies_of(arm: Sequence[Change]) -> tuple[str, ...]:
    return tuple(change.remedy for change in arm)


def injected(arm: Changes) -> tuple[str, ...]:
    """Returns the remedies that kperf applies from outside."""
    return tuple(change.remedy for change in arm if not change.flags)


def changes_numerics(arm: Changes) -> bool:
    return any(catalog()[change.remedy].changes_numerics for change in arm)


def command_of(command: Sequence[str], arm: Changes) -> tuple[str, ...]:
    """Returns the command with the arm's flags. One of the form `--name=value` replaces the user's."""
    flags = [flag for change in arm for flag in change.flags]
    replaced = {flag.partition("=")[0] for flag in flags if "=" in flag}
    return (*(word for word in command if "=" not in word or word.partition("=")[0] not in replaced), *flags)


def by_own_flag(remedy: str, command: Sequence[str], facts: Mapping[str, Any]) -> Change | None:
    """Returns the change that uses the program's own flag for a remedy, if it has one."""
    trial = for_trials()[remedy]
    if not trial.flags or remedy not in facts["possible"]:
        return None
    for word in command:  # a program with its own parser shows its flag only if the user has turned it off
        name, _, value = word.partition("=")
        if value in ("False", "false") and re.fullmatch(trial.flags, name.lstrip("-").replace("-", "_")):
            return Change(remedy, (f"{name}={'True' if value == 'False' else 'true'}",))
    # Flags are added at the end, so that must be where the program's own arguments are.
    arguments = facts.get("arguments")
    if arguments is None or list(command[len(command) - len(arguments) :]) != arguments or _is_shell(command):
        return None
    for name, option in facts.get("options", {}).items():
        if re.fullmatch(trial.flags, name) and (flags := _flags(option, trial.flag_values, facts["possible"][remedy])):
            return Change(remedy, flags)
    return None


def _is_shell(command: Sequence[str]) -> bool:
    return bool(re.search(r"(^|/)(ba|z|da)?sh$|\.sh$", command[0]))


def _flags(option: Mapping[str, Any], values: Sequence[str], figures: Mapping[str, Any]) -> tuple[str, ...]:
    if "num_workers" in figures:
        return (option["flag"], str(figures["num_workers"]))
    if value := next((value for value in values if value in option["choices"]), None):
        return (option["flag"], value)
    return (option["flag"],) if option["is_switch"] and not option["is_on"] else ()
