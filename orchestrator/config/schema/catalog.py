"""Looks up which keys a task's config may hold, and of what type. Fixed and swept keys are alike."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import Field
from pydantic.fields import FieldInfo

from orchestrator.config.dotted_keys import flatten, is_within, join
from orchestrator.config.schema import field_types, sections
from orchestrator.config.schema.generation_config import generation_fields
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.script_names import script_refusal, trainer_name
from orchestrator.config.schema.training_arguments import affects_only_results, refusal, training_fields
from trials.data.conversations.layouts import column_roles
from trials.errors import suggestion
from trials.spec import Affects
from trials.tasks import TASK_NAMES, find_task, is_custom_trainer, is_script
from trials.tasks.base import Option

FREE_FORM = FieldInfo.from_annotated_attribute(Any, None)
_FREE_MAPPING = FieldInfo.from_annotated_attribute(dict[str, Any], Field(default_factory=dict))
_CUSTOM_TRAINER_FIELDS = {
    "model": _FREE_MAPPING,
    "model.name": FieldInfo.from_annotated_attribute(field_types.HubNameOrPath, None),
    "data": _FREE_MAPPING,
    "data.files": FieldInfo.from_annotated_attribute(
        dict[str, field_types.DataPaths | None],
        sections.declare(None, "The script's files.", Affects.MEMORY),
    ),
}
_SCRIPT_FIELDS = {"model.kernels": sections.ModelConfig.model_fields["kernels"]}


@dataclass(frozen=True)
class Setting:
    key: str
    field: FieldInfo

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def kinds(self) -> list[Any]:
        """Returns the types that it takes."""
        return list(_members(self.field.annotation))

    @property
    def section(self) -> type[sections.Section] | None:
        classes = (kind for kind in self.kinds if isinstance(kind, type) and kind is not Any)
        return next((kind for kind in classes if issubclass(kind, sections.Section)), None)

    @property
    def item(self) -> "Setting":
        """Returns the setting of a list's items."""
        kinds = self.arguments_of(list)
        return Setting(f"{self.key}[]", FieldInfo.from_annotation(kinds[0]) if kinds else FREE_FORM)

    def arguments_of(self, origin: Any) -> tuple[Any, ...]:
        """Returns what is in the brackets of its `dict`, `list` or `Literal` type, if it has one."""
        return next((get_args(kind) for kind in self.kinds if get_origin(kind) is origin), ())


ROOT = Setting("", FieldInfo.from_annotation(sections.SweepConfig))


@dataclass(frozen=True)
class Catalog:
    task: str | None  # None allows whatever some built-in task allows

    @property
    def custom_trainer(self) -> bool:
        return self.task is not None and is_custom_trainer(self.task)

    @property
    def script(self) -> bool:
        return self.task is not None and is_script(self.task)

    @property
    def sweepable_sections(self) -> tuple[str, ...]:
        has_script = self.script or self.task is None
        return (*sections.SWEEPABLE_SECTIONS, *(["script"] if has_script else []))

    def is_custom_key(self, key: str) -> bool:
        """Says whether a key lies outside the config's sections, and so is named by the user."""
        section = key.partition(".")[0]
        if section == "script":  # A build function may have a parameter of this name.
            return section not in self.sweepable_sections
        return section not in sections.SweepConfig.model_fields

    @cached_property
    def options(self) -> dict[str, FieldInfo]:
        """Returns the keys that the task adds to the config's sections."""
        names = TASK_NAMES if self.task is None else () if self.custom_trainer else (self.task,)
        return {option.key: _option_field(option) for name in names for option in find_task(name).options}

    def affects(self, key: str) -> Affects:
        """Returns what a key bears on. Unless something says otherwise, that is results and memory."""
        if self.script and affects_only_results(trainer_name(key)):
            return Affects.RESULTS
        declared = (each for setting in self._path_to(key) for each in setting.field.metadata)
        return [Affects.RESULTS | Affects.MEMORY, *(each for each in declared if type(each) is Affects)][-1]

    def is_default(self, key: str, value: Any) -> bool:
        """Says whether loading gives the key this value when a config leaves it out."""
        *_, parent, setting = path = ROOT, *self._path_to(key)
        for outer in (each for each in path if each.field.default_factory and not each.section):
            if isinstance(default := outer.field.get_default(call_default_factory=True), dict) and default:
                return flatten(default, outer.key).get(key, ...) == value
        is_filled_in = key in self.options or (parent.section and setting.name in parent.section.model_fields)
        if setting.key != key or not is_filled_in or setting.field.is_required():
            return False
        return as_plain_data(setting.field.get_default(call_default_factory=True)) == value

    def find(self, key: str) -> Setting:
        setting = ROOT
        for name in key.split("."):
            setting = self.child(setting, name)
        return setting

    def child(self, parent: Setting, name: str) -> Setting:
        """Returns the setting under `parent`. Raises ValueError, with the fix, if there is none."""
        key = join(parent.key, name)
        if key == "script" and key not in self.sweepable_sections:
            raise ValueError(f"only a script takes this section, as in task: train.py, and not {self.task}")
        if self.script and (reason := script_refusal(parent.key, name)):
            raise ValueError(reason)
        if self.script and key in _SCRIPT_FIELDS:
            return Setting(key, _SCRIPT_FIELDS[key])
        if self.custom_trainer and key in _CUSTOM_TRAINER_FIELDS:
            return Setting(key, _CUSTOM_TRAINER_FIELDS[key])
        if parent.key == "training" and (reason := refusal(name)):
            raise ValueError(reason)
        if parent.section and name in parent.section.model_fields:
            return Setting(key, parent.section.model_fields[name])
        if (fields := self.fields(parent)) is not None:
            if name not in fields and self.script and parent.key == "training" and name.isidentifier():
                return Setting(key, FREE_FORM)  # Only the job can tell if a subclass has this field.
            if name not in fields:
                raise ValueError(self._unknown(parent, name, fields))
            return Setting(key, fields[name])
        if Any in parent.kinds and not parent.key.startswith("script.env."):
            return Setting(key, FREE_FORM)
        if not parent.arguments_of(dict):
            raise ValueError(f"{parent.key} is a single value, with no keys under it")
        return Setting(key, _item_field(parent))

    def fields(self, parent: Setting) -> dict[str, FieldInfo] | None:
        """Returns the keys under a setting, or None if they are not a fixed set."""
        if parent.section:
            inside = (Setting(*each) for each in self.options.items() if is_within(each[0], parent.key))
            options = {option.name: option.field for option in inside}
            arguments = training_fields() if parent.key == "training" else {}
            return parent.section.model_fields | options | arguments
        if not parent.arguments_of(dict):
            return None
        if parent.key == "model.generation":
            return generation_fields()
        if parent.key == "data.columns" and self.task:
            return dict.fromkeys(column_roles(find_task(self.task).roles), _item_field(parent))
        if get_origin(names := parent.arguments_of(dict)[0]) is Literal:
            return dict.fromkeys(get_args(names), _item_field(parent))
        return None

    @cached_property
    def declared(self) -> list[Setting]:
        """Lists every setting that has a fixed name, outer ones first."""
        return sorted(self._settings_under(ROOT), key=lambda setting: setting.key.count("."))

    @cached_property
    def sweepable(self) -> list[Setting]:
        """Lists the settings with a fixed name that can be swept. The script's have none."""
        prefixes = tuple(f"{section}." for section in sections.SWEEPABLE_SECTIONS)
        return [setting for setting in self.declared if setting.key.startswith(prefixes)]

    def _path_to(self, key: str) -> list[Setting]:
        """Returns the settings from the root down to a key, as far as the catalog knows them."""
        path = [ROOT]
        with suppress(ValueError):
            for name in key.split("."):
                path.append(self.child(path[-1], name))
        return path

    def _settings_under(self, parent: Setting) -> Iterator[Setting]:
        for name in self.fields(parent) or ():
            if join(parent.key, name) == "script" and name not in self.sweepable_sections:
                continue
            yield (setting := self.child(parent, name))
            yield from self._settings_under(setting)

    def _unknown(self, parent: Setting, name: str, fields: dict[str, FieldInfo]) -> str:
        if join(parent.key, name) in Catalog(None).options:
            return f"the task {self.task} does not take this setting"
        hint = suggestion(name, fields)
        if parent.key == "data.columns":
            return f"the task {self.task} has no such role. {hint}"
        if ":" in name:
            hint = "Put a space after the colon"
        elif elsewhere := [other.key for other in self.declared if f".{other.key}".endswith(f".{name}")]:
            hint = "Nest the keys: dots work only under parameters" if "." in name else ""
            hint = hint or f"Did you mean {' or '.join(elsewhere)}?"
        return f"no such setting. {hint}"


def _option_field(option: Option) -> FieldInfo:
    is_mapping = isinstance(option.default, dict)
    default = option.default.copy if is_mapping else option.default
    field = sections.declare(default, option.description, option.affects, **option.bounds)
    annotation = option.annotation or (dict[str, Any] if is_mapping else type(option.default))
    return FieldInfo.from_annotated_attribute(annotation, field)


def _item_field(mapping: Setting) -> FieldInfo:
    annotation = mapping.arguments_of(dict)[1]
    if annotation is Any:
        return FREE_FORM
    return FieldInfo.from_annotated_attribute(annotation, None if NoneType in _members(annotation) else ...)


def _members(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    else:
        yield annotation
