"""Finds a config's sweeps. It imports little, since `--help` loads it."""

from typing import TYPE_CHECKING

from trials.errors import InputError

if TYPE_CHECKING:
    from orchestrator.config.loader import LoadedConfig
    from orchestrator.ledger.sweep_dir import SweepFolder

MAX_LISTED_IDS = 10


def sweeps_of(loaded: "LoadedConfig") -> list["SweepFolder"]:
    """Returns the config's sweeps, newest first. Those that cannot be read are among them."""
    from orchestrator.ledger.sweep_dir import SweepFolder

    return SweepFolder.of_config(loaded)


def no_sweep(loaded: "LoadedConfig") -> str:
    """Describes what a config without a sweep has found."""
    from orchestrator.ledger.sweep_dir import SweepFolder

    parent = loaded.config.output_dir / loaded.config.name
    others = f", but for another {loaded.path.name}'s. To share those, set `name: {loaded.config.name}`"
    return f"no sweep in {parent} yet{others if SweepFolder.all_in(parent) else ''}"


def find_sweep(loaded: "LoadedConfig", sweep_id: str | None = None) -> "SweepFolder":
    """Returns the config's latest sweep, or the one with this id, which may leave out the config's name.

    The id is only compared with those of the sweeps and of their copies, and never made into a path.
    """
    from orchestrator.ledger.sweep_dir import SweepFolder

    output_dir, name = loaded.config.output_dir, loaded.config.name
    for folder in SweepFolder.all_in(output_dir / name) if sweep_id else ():
        if sweep_id in (folder.id, folder.path.name):
            return folder
    if not (folders := sweeps_of(loaded)):
        raise InputError(f"{loaded.path}: there is {no_sweep(loaded)}. Run `sweep` first")
    if sweep_id is None:
        return folders[0]
    latest = ", ".join(each.id for each in folders[:MAX_LISTED_IDS])
    latest += f". `history` lists all {len(folders)}" if len(folders) > MAX_LISTED_IDS else ""
    raise InputError(f"{loaded.path}: there is no sweep {sweep_id!r} in {output_dir}. The latest: {latest}")
