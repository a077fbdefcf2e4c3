"""What a framework's job trains, as its adapter finds it when the user gives no `config`."""

import contextlib
import dataclasses
import fnmatch
import json
import os
from collections.abc import Mapping
from typing import Any

from . import _core
from ._errors import Error, MismatchError
from ._options import plain_config
from ._reading import Reader
from ._run import Run

_KEY = "stepwell.recipe"
_CHANGES_SHOWN = 12


@dataclasses.dataclass
class Recipe:
    """It lies in the checkpoints' metadata and not in the run's identity, since only the settings
    that both jobs know are compared: those of an older stepwell or framework are fewer."""

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Those left to the framework, whose next version may have another default.
    defaults: list[str] = dataclasses.field(default_factory=list)

    def add(self, key: str, value: object, is_default: bool = False) -> None:
        self.settings[key] = json.dumps(plain_config(value, depth=1), sort_keys=True)
        if is_default:
            self.defaults.append(key)

    def changes(self, saved: dict[str, Any]) -> dict[str, str]:
        return {
            key: f"{key} is {value:.200} here and was {saved['settings'][key]:.200}"
            for key, value in self.settings.items()
            if saved["settings"].get(key, value) != value
            and not (key in self.defaults and key in saved["defaults"])
        }

    def inherit(self, saved: dict[str, Any]) -> None:
        """Keeps what only an earlier job could tell."""
        self.defaults += [key for key in saved["defaults"] if key not in self.settings]
        self.settings = saved["settings"] | self.settings

    def store(self, run: Run) -> None:
        run.set_metadata(_KEY, json.dumps(dataclasses.asdict(self)))

    def restore(self, run: Run, steps: int, options: Mapping[str, Any]) -> int:
        """As run.restore, if the run has trained the same. `options` are those of `run`."""
        if options.get("config") is not None:
            return run.restore(steps)
        # First without a claim, so that a refusal leaves the run and the model as they are.
        peeked = _peek(run) if run.rank == 0 else ""
        self._compare(run._group.broadcast(peeked), options)
        step = run.restore(steps)
        if step > 0 and (text := run.metadata(_KEY)):
            if (allowed := self._compare(text, options)) and run.rank == 0:
                _core.warn(
                    f"going on with a change: {allowed}. The weights, and the optimizer's settings "
                    "such as its learning rate, are the checkpoint's all the same"
                )
            self.inherit(json.loads(text))
        self.store(run)
        return step

    def _compare(self, text: str, options: Mapping[str, Any]) -> str:
        changes = self.changes(json.loads(text)) if text else {}
        patterns = options.get("may_change", ())
        patterns = [patterns] if isinstance(patterns, str) else patterns
        refused = [
            change
            for key, change in changes.items()
            if not any(fnmatch.fnmatchcase(key, str(pattern)) for pattern in patterns)
        ]
        if refused and not options.get("allow_change"):
            raise MismatchError(
                f"this job differs from what its run has trained so far: {_shown(refused)}. Give "
                "it another location; or if the change is meant, name it in the run's option "
                "may_change, or set allow_change=True"
            )
        return _shown([*changes.values()])


def _shown(changes: list[str]) -> str:
    more = len(changes) - _CHANGES_SHOWN
    return "; ".join(changes[:_CHANGES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _peek(run: Run) -> str:
    # The restore reports what is wrong with the run, and its checkpoint is compared too.
    with contextlib.suppress(Error), Reader(os.fsdecode(run._location)).latest() as latest:
        return latest.metadata.get(_KEY, "")
    return ""
