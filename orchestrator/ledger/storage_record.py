"""Remembers a sweep's place in the `storage`, so that a copy of its folder can tell that it is another's."""

import json
from dataclasses import asdict, dataclass

from orchestrator.ledger.listing import Entry
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.errors import InputError
from trials.storage import write_atomically

FORMAT = 1
FILE = "storage.json"


@dataclass(frozen=True)
class StorageRecord:
    prefix: str  # under the storage
    directory: str  # of the sweep that writes there
    storage: str  # the folder, or nothing for a bucket, whose URI may hold a secret

    @classmethod
    def of(cls, prefix: str, directory: object, storage: str) -> "StorageRecord":
        return cls(prefix, str(directory), "" if "://" in storage else storage)

    @classmethod
    def read(cls, folder: SweepFolder) -> "StorageRecord | None":
        """Returns None for a sweep that has not used a storage."""
        path = folder.path / FILE
        try:
            content = json.loads(path.read_bytes())
            if content["format"] <= FORMAT:
                return cls(content["prefix"], content["directory"], content["storage"])
        except FileNotFoundError:  # An earlier release has always used the sweep's id.
            config = Entry.read(folder.path).start.get("config", {})
            storage = config.get("storage")
            return cls.of(folder.id, f"{config['output_dir']}/{folder.id}", storage) if storage else None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or start a new sweep") from None
        raise InputError(f"{path} has format {content['format']}, from a newer release. Upgrade to open it")

    def write(self, folder: SweepFolder) -> None:
        write_atomically(folder.path / FILE, json.dumps({"format": FORMAT} | asdict(self)) + "\n")

    def is_left_behind(self, folder: SweepFolder, storage: str) -> bool:
        """Says whether the sweep's folder has moved without its storage, which an original may still use."""
        now = self.of(self.prefix, folder.path, storage)
        return now.directory != self.directory and now.storage == self.storage
