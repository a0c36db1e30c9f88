"""Builds a SweepConfig from the written tree, checking the keys that must agree with each other."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import enclosing_keys, find, put
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.parsing.scalars import Scalar
from orchestrator.config.schema.catalog import ROOT, Catalog
from orchestrator.config.schema.links import Link, with_stand_ins
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.search_space import Choice, Space
from orchestrator.config.schema.sections import ResourcesConfig, SweepConfig, TrainingConfig
from orchestrator.config.schema.settings_tree import settings_tree
from orchestrator.config.validation import defaults
from orchestrator.config.validation.links import check_changing_sources, complete_links, read_links
from orchestrator.config.validation.notify_urls import checked_urls
from orchestrator.config.validation.overrides import Overridden, expand_short_form
from orchestrator.config.validation.parameters import is_link, read_parameters, swept_setting
from orchestrator.config.validation.script import check_script
from orchestrator.config.validation.start_with import read_start_with
from orchestrator.config.validation.type_checker import Checker
from trials.tasks import is_custom_trainer

_READS_GUESSES = "gp"
_A_SPACE = "{training.learning_rate: {min: 1e-5, max: 1e-3, log: true}}"
_SOURCES = ("files", "hub", "loader")
_REQUIRED_KEYS = ("model.name", "data.files", "data.files.train", "data.hub", "data.hub.name", "data.loader")
_OPTIONAL_SECTIONS = ("model.lora", "data.files", "data.hub")


def make_checker(tree: dict[str, Any], folder: Path, errors: ConfigErrors) -> Checker:
    """Returns a checker for the config's task, which decides what the other keys may be."""
    any_task = Checker(Catalog(None), folder, errors)
    node = tree.get("task")
    task = any_task.check(any_task.catalog.find("task"), node, "task") if "task" in tree else None
    if task is None and isinstance(node, Scalar) and (is_custom_trainer(node.text) or ".py " in node.text):
        # It is mistyped, but still a custom Trainer, whose keys differ.
        task = "".join(node.text.partition(".py ")[:2]).strip()
    return Checker(Catalog(task), folder, errors)


@dataclass(frozen=True)
class Assembled:
    config: SweepConfig
    links: dict[str, Link]
    custom_values: dict[str, Any]


def assemble(tree: dict[str, Any], overridden: Overridden, default_name: str, checker: Checker) -> Assembled:
    """Returns the config with every default filled in. It is complete only if no error was recorded."""
    catalog, errors, pinned = checker.catalog, checker.errors, overridden.custom_values
    if overridden.is_auto and catalog.custom_trainer:
        errors.add("parameters", f"only a built-in task has a usual space. List the keys, as in {_A_SPACE}")
        tree = tree | {"parameters": {}}
    parameters, link_entries = read_parameters(tree, pinned, checker)
    links = read_links(link_entries, [*parameters, *link_entries], checker)
    if catalog.script:
        tree = tree | {"script": tree.get("script") or {}}
    if catalog.custom_trainer:
        tree = {"model": None, "data": None} | tree
    elif isinstance(tree.get("parameters"), dict):
        _add_swept_sections(tree, errors)
    checker.check_required(SweepConfig, tree, "")
    written = {"output_dir": Scalar(str(SweepConfig.model_fields["output_dir"].default)), **tree}
    written["name"] = written.get("name") or Scalar(default_name)
    written.pop("parameters", None)
    entries = None
    if isinstance(written.get("search"), dict):  # Its values have the types of the swept keys.
        written["search"] = dict(written["search"])
        entries = written["search"].pop("start_with", None)
    urls = checked_urls(written.pop("notify", None), errors)
    values: dict[str, Any] = checker.check_keys(ROOT, written, "") | {"notify": urls}
    config = SweepConfig.model_construct(
        **{name: value for name, value in values.items() if value is not None}, parameters=parameters
    )
    if catalog.custom_trainer and "batch_size" not in config.training.model_fields_set:
        config = config.model_copy(
            update={"training": config.training.model_copy(update={"batch_size": None})}
        )
    custom_values = {key: _custom_value(key, node, checker) for key, node in pinned.items()}
    can_follow = links and not errors.found_in("task", *catalog.sweepable_sections, *pinned)
    fixed = settings_tree(config, catalog, custom_values) if can_follow else None
    links = complete_links(links, parameters, fixed, overridden.ever_swept, checker) if fixed else {}
    swept = with_stand_ins(parameters, links)
    if not catalog.custom_trainer and isinstance(tree.get("data"), dict):
        _check_data_source(tree["data"], swept, errors)
    if not catalog.custom_trainer and isinstance(tree.get("model"), dict):
        _check_quantization(values.get("model"), swept, errors)
    _check_precision(config.training, swept, errors)
    _check_whole_gpus(config.resources, errors)
    _check_swept_keys_nest(as_plain_data(values), swept, errors)
    start_with = read_start_with(entries, parameters, link_entries, overridden.ever_swept, checker)
    config = config.model_copy(update={"search": config.search.model_copy(update={"start_with": start_with})})
    search = defaults.complete_search(config, errors)
    config = config.model_copy(
        update={
            "metric": defaults.complete_metric(config.metric, catalog, errors),
            "search": search,
            "scheduler": defaults.complete_scheduler(config.scheduler, search),
            "mlflow": defaults.complete_mlflow(config.mlflow, config.name, config.output_dir, errors),
        }
    )
    _check_search(config, swept, catalog.custom_trainer, errors)
    _check_hints(config, errors)
    check_changing_sources(links, config, errors)
    if catalog.script:
        check_script(config, swept, custom_values, errors)
    if overridden.is_auto and not overridden.ever_swept:
        errors.warn("parameters", "the config fixes every key of the task's usual space, so one trial runs")
    return Assembled(config, links, custom_values)


def _custom_value(key: str, node: Any, checker: Checker) -> Any:
    try:
        setting = swept_setting(key, checker.catalog)
    except ValueError as error:
        checker.errors.add(key, str(error))
        return None
    return checker.check(setting, node, key)


def _add_swept_sections(tree: dict[str, Any], errors: ConfigErrors) -> None:
    """Turns on each swept key's section. A required key that is only swept takes its first value."""
    for key, entry in tree["parameters"].items():
        # A section that is no mapping is reported when it is checked.
        with suppress(ValueError):
            for outer in reversed(enclosing_keys(key)[1:]):
                if outer in ("model", *_OPTIONAL_SECTIONS):
                    expand_short_form(tree, outer)
                if outer in _OPTIONAL_SECTIONS and find(tree, outer) is None:
                    put(tree, outer, {})
            if key in _REQUIRED_KEYS and not is_link(entry) and find(tree, key) is None:
                items = entry.get("values") if isinstance(entry, dict) else entry
                put(tree, key, items[0] if isinstance(items, list) and items else Scalar(""))
                errors.mute(key)


def _check_data_source(data: dict[str, Any], parameters: Space, errors: ConfigErrors) -> None:
    given = [source for source in _SOURCES if data.get(source) is not None]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        errors.add("data", f"give exactly one of files, hub and loader, but got {found}")
    for source in _SOURCES:
        space = parameters.get(f"data.{source}")
        if isinstance(space, Choice) and None in space.values:
            errors.add(f"parameters.data.{source}", "every trial needs data, so no value can be null")
    swept = [f"parameters.{key}" for key in parameters if key.startswith("data.loader_kwargs")]
    if "loader" not in given:
        for place in ["data.loader_kwargs"] if data.get("loader_kwargs") else swept:
            errors.add(place, "these are the arguments of data.loader, which is not set")


def _check_quantization(model: Any, parameters: Space, errors: ConfigErrors) -> None:
    def values_of(name: str) -> Sequence[Any]:
        space = parameters.get(f"model.{name}")
        if not isinstance(space, Choice):
            return [getattr(model, name, None)]
        return [] if space.when else space.values  # Loading the model checks what a condition leads to.

    if any(values_of("quantization")) and None in values_of("lora") and not errors.found_in("model"):
        place = ("parameters." if "model.quantization" in parameters else "") + "model.quantization"
        errors.add(place, "only adapters can train on a 4-bit model. Set model.lora for every such trial")


def _check_precision(training: TrainingConfig, parameters: Space, errors: ConfigErrors) -> None:
    def place_if_true(name: str) -> str | None:
        if isinstance(space := parameters.get(f"training.{name}"), Choice):
            return f"parameters.training.{name}" if any(space.values) else None
        return f"training.{name}" if getattr(training, name, False) else None

    for first, second in (("bf16", "fp16"), ("bf16_full_eval", "fp16_full_eval")):
        if place_if_true(first) and (place := place_if_true(second)):
            errors.add(place, f"a trial cannot have both {first} and {second} true. Keep one")


def _check_whole_gpus(resources: ResourcesConfig, errors: ConfigErrors) -> None:
    shares = [each.gpus for each in (resources, *(resources.tiers or ())) if each is not None]
    if (resources.workers or 1) > 1 and any(isinstance(gpus, float) and 0 < gpus < 1 for gpus in shares):
        errors.add(
            "resources.workers",
            "several workers cannot run on fractions of a GPU, as NCCL refuses two ranks on one device. "
            "Set gpus to 1, or workers to 1",
        )


def _check_swept_keys_nest(fixed: dict[str, Any], parameters: Space, errors: ConfigErrors) -> None:
    if isinstance(find(fixed, "script.args"), list):  # A swept argument joins a list.
        put(fixed, "script.args", {})
    for key in parameters:
        try:
            put(fixed, key, None)
        except ValueError as error:
            errors.add(f"parameters.{key}", str(error))


def _check_search(
    config: SweepConfig, parameters: Space, has_own_trainer: bool, errors: ConfigErrors
) -> None:
    if errors.found_in("parameters", "search", "training"):
        return

    def is_set(name: str) -> bool:
        swept = parameters.get(f"training.{name}")
        return (swept is not None and not swept.when) or getattr(config.training, name, None) is not None

    search = config.search
    needed = ("learning_rate", "batch_size") if has_own_trainer else ("learning_rate",)
    if search.learning_rate_scaling != "none" and (missing := [name for name in needed if not is_set(name)]):
        errors.add("search.learning_rate_scaling", f"set or sweep training.{missing[0]}, which it works on")
    if search.learning_rate_scaling != "none" and config.memory.on_oom == "shrink":
        errors.warn(
            "search.learning_rate_scaling",
            "a trial whose batch shrinks keeps the rate of the batch that it asked for",
        )
    if search.finalists and "training.seed" in parameters:
        errors.add(
            "search.finalists", "they are rerun with other seeds, so training.seed cannot be swept too"
        )


def _check_hints(config: SweepConfig, errors: ConfigErrors) -> None:
    """Warns of each guess, first setting and limit that the search will not use."""
    if errors.found_in("parameters", "search"):
        return
    search = config.search
    for key, space in config.parameters.items():
        if space.guess not in (None, ()) and search.method != _READS_GUESSES:
            problem = f"the method {search.method} ignores a guess"
            fix = f"Set search.method to {_READS_GUESSES}, or put the value in search.start_with"
            errors.warn(f"parameters.{key}.guess", f"{problem}. {fix}")
    if search.patience and config.scheduler.type == "pbt":
        errors.warn(
            "search.patience",
            "pbt starts all its trials before any has ended, so this has no effect. "
            "Set search.max_minutes or search.max_device_hours",
        )
    if search.max_trials < len(search.start_with):
        errors.warn(
            "search.start_with",
            f"the search ends after {search.max_trials:,} of these {len(search.start_with):,} settings. "
            "Raise search.max_trials, or list fewer",
        )
