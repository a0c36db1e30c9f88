"""Refuses code that imports a module of the user's by the name of one of this project's packages."""

import os
from pathlib import Path

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.paths import absolute_path
from orchestrator.own_packages import NAMES, ROOT, look_alike
from orchestrator.preflight.user_code import script_imports
from trials.errors import SettingError

JOBS_FOLDER = "working_dir_files"  # in the path to which Ray unpacks a submitted job


def refuse_name_clashes(loaded: LoadedConfig) -> None:
    """A look-alike that nothing imports does no harm, except in a submitted job's folder."""
    folder, config = loaded.path.parent, loaded.config
    unpacked = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if JOBS_FOLDER in each]
    if found := _code_named(NAMES, list(map(Path, unpacked))):
        problem = f"the job's workers would import its {found.name} in place of this project's package"
        raise SettingError("ray.address", f"{problem}. Rename it, or list it in the job's `excludes`")
    named = {"task": config.task, "data.loader": dict(config.data).get("loader")}
    for key, reference in named.items():
        if key == "task" and loaded.catalog.script:
            _check_imports(key, absolute_path(config.task, folder), folder)
        elif isinstance(reference, str) and ":" in reference:
            module = folder.joinpath(*reference.partition(":")[0].split("."))
            _check_imports(key, module / "__init__.py" if module.is_dir() else Path(f"{module}.py"), folder)


def _check_imports(key: str, entry: Path, config_folder: Path) -> None:
    folders = [entry.parent, config_folder]
    if not _code_named(NAMES, folders):
        return
    for file, module in script_imports(entry):
        package, _, inside = module.partition(".")
        part = ROOT / package / inside.partition(".")[0]
        is_ours = inside and (part.is_dir() or part.with_suffix(".py").exists())
        if package in NAMES and not is_ours and (found := _code_named((package,), folders)):
            problem = f"{file} imports {found}, but a sweep needs the name {package} for its own package"
            raise SettingError(key, f"{problem}. Rename it")


def _code_named(names: tuple[str, ...], folders: list[Path]) -> Path | None:
    found = (look_alike([folder], [name]) for name in names for folder in folders)
    return next((each for each in found if each and (each.is_file() or any(each.glob("*.py")))), None)
