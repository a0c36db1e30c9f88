"""Says which of the config's values a script has taken from its TrainingArguments."""

from collections.abc import Iterable
from typing import Any

from trials.errors import InputError
from trials.training.setup.access_tracking import TrackedSettings
from trials.training.setup.optimizers import IN_GROUPS, values_held


class ScriptSettings(TrackedSettings):
    def note_reads(self, names: Iterable[str], optimizer: Any) -> None:
        """A script may read a value only to print it, so an optimizer that it has built must hold it too."""
        self.read.update({"script", "model", "data"})  # The command line and the environment check their own.
        for name in names:
            self.read.add(key := f"training.{name}")
            held = values_held(optimizer, IN_GROUPS[name]) if optimizer and name in IN_GROUPS else []
            if held and (value := self._tree["training"][name]) not in held:
                raise InputError(
                    f"{key} is {value}, but the script's own optimizer has {max(held)}. {self.fix(key)}"
                )

    def fix(self, key: str, part: str = "optimizer") -> str:
        return (
            f"Remove that key, and set what the script makes its {part} from under script.args or script.env"
        )
