"""Lays out the sections of a config that a trial gets, as plain data."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from orchestrator.config.dotted_keys import find, put
from orchestrator.config.schema.catalog import Catalog
from orchestrator.config.schema.plain_data import as_plain_data
from orchestrator.config.schema.sections import SweepConfig


def fixed_settings(config: SweepConfig, catalog: Catalog) -> dict[str, Any]:
    tree = {name: as_plain_data(getattr(config, name)) for name in catalog.sweepable_sections}
    for key, option in catalog.options.items():
        if find(tree, key) is None:
            put(tree, key, option.get_default(call_default_factory=True))
    # Whatever is absent here is left to Trainer, or to the user's script.
    for name in ("batch_size", "optim_kwargs"):
        if not tree["training"][name]:
            del tree["training"][name]
    return tree


def settings_tree(config: SweepConfig, catalog: Catalog, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fixed settings, with the values put in by their dotted keys."""
    tree = fixed_settings(config, catalog)
    if isinstance(items := find(tree, "script.args"), list):
        tree["script"] |= {"args": {}, "argv": items}
    for key, value in values.items():
        put(tree, key, deepcopy(value))
    return tree
