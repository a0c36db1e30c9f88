"""Finds what a custom Trainer's config names, and what its trials have read by themselves."""

from pathlib import Path

from orchestrator.cluster.first_reads import hash_if_readable
from orchestrator.config.paths import absolute_path
from orchestrator.ledger.event_log import read_events, read_state
from orchestrator.ledger.events import reads_in
from orchestrator.ledger.moves import Move, Place, in_paths_of
from orchestrator.ledger.sweep_dir import SweepFolder

_MARKS_A_MODEL = ("config.json", "adapter_config.json", "modules.json", "tokenizer_config.json")


def names_data(text: str, folder: Path, inputs: list[str]) -> bool:
    """Says whether a value, or the value of a `name=value` item, is the path of an input that is no model."""
    texts = (each for each in (text, text.partition("=")[2]) if each and "\0" not in each)
    named = {str(absolute_path(each, folder)) for each in texts}.intersection(inputs)
    return any(not any(Path(path, name).exists() for name in _MARKS_A_MODEL) for path in named)


def hub_commits(sweep: SweepFolder) -> dict[str, str]:
    return {name: each for name, each in _reads(sweep).items() if not Path(name).is_absolute()}


def files_read(sweep: SweepFolder) -> dict[str, str]:
    """Returns the hash of each file as the first job read it."""
    return {name: each for name, each in _reads(sweep).items() if Path(name).is_absolute()}


def as_they_are(files: dict[str, str], move: Move) -> dict[str, str]:
    return {path: hash_if_readable(move.of_file(path))[: len(earlier)] for path, earlier in files.items()}


def _reads(sweep: SweepFolder) -> dict[str, str]:
    reads: dict[str, str] = {}
    for event in in_paths_of(Place.of(read_state(sweep.ledger)), read_events(sweep.ledger)):
        reads = reads_in(event) | reads
    return reads
