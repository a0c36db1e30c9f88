from dataclasses import dataclass
from itertools import count

import pytest

from trials.data.loading import load_splits, open_split
from trials.errors import SettingError
from trials.spec import DataSource, Role, Splits

ROLES = {
    "class": (Role("text", "text"), Role("text_pair", "text", required=False), Role("label", "class")),
    "number": (Role("text", "text"), Role("label", "number")),
    "tags": (Role("tokens", "words"), Role("tags", "tags")),
    "text": (Role("text", "text"), Role("target", "text", required=False)),
    "classes": (Role("text", "text"), Role("labels", "classes")),
    "conversation": (Role("messages", "conversation"),),
    "pair": (Role("prompt", "prompt"), Role("chosen", "reply"), Role("rejected", "reply")),
}


@dataclass
class Loaded:
    splits: Splits

    def rows(self, split="train"):
        """Each row as a tuple, with labels by name."""
        return [tuple(map(self._named, row.values())) for row in open_split(self.splits, split).to_list()]

    def _named(self, value):
        if isinstance(value, list):
            return [self._named(item) for item in value]
        return self.splits.labels[value] if isinstance(value, int) else value

    def warning(self):
        """The one warning besides that of shared texts, which a file used twice always gives."""
        (found,) = self.warnings()
        return found

    def warnings(self):
        return [warning for warning in self.splits.warnings if "also has the text" not in warning]


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self._outputs = count()

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def load_source(self, task="class", **settings):
        directory = self.folder / "splits" / str(next(self._outputs))
        return Loaded(load_splits(DataSource(str(self.folder), **settings), ROLES[task], directory))

    def load_files(self, task="class", name="csv", **contents_and_settings):
        """Loads `train=`, `validation=` and `test=` contents, saved with the extension `name`."""
        files = {
            split: self.write(f"{split}.{name}", contents_and_settings.pop(split))
            for split in ("train", "validation", "test")
            if split in contents_and_settings
        }
        return self.load_source(task, files=files, **contents_and_settings)

    def load(self, content, name="csv", task="class", **settings):
        """Loads one file as training and validation data, so that no row is held out."""
        path = self.write(f"train.{name}", content)
        return self.load_source(task, files={"train": path, "validation": path}, **settings)

    def refusal(self, *args, **settings):
        with pytest.raises(SettingError) as caught:
            self.load(*args, **settings)
        return caught.value


@pytest.fixture
def data(tmp_path):
    return Workspace(tmp_path)
