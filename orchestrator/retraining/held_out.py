"""Chooses the rows on which the challenger and the champion are compared."""

from dataclasses import replace

from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.config.schema.sections import DataConfig
from orchestrator.tracking.models.registry import Version
from trials.errors import SettingError

TEST_FRACTION = 0.1


def with_held_out_data(loaded: LoadedConfig) -> LoadedConfig:
    """Returns the config with a test split, on which the two models are compared, unless a script has it."""
    config = loaded.config
    if not isinstance(config.data, DataConfig):
        if config.retrain.require_significance:
            raise SettingError(
                "retrain.require_significance",
                "a custom Trainer gives one score for all its test data, so the gain has no interval. "
                "Remove this key, and set retrain.min_improvement above the score's noise",
            )
        return loaded
    if "data.test_fraction" in loaded.swept:
        raise SettingError("data.test_fraction", "every trial must hold out the same rows. Give one value")
    data = config.data.model_copy(update={"test_fraction": config.data.test_fraction or TEST_FRACTION})
    return replace(loaded, config=config.model_copy(update={"data": data}))


def held_out(test_fraction: float, champion: Version | None) -> Params:
    """Returns the setting that holds out only rows on which neither model has trained."""
    theirs = champion.value("test_fraction") if champion else None
    # A larger share holds every smaller one, and the champion has trained on the difference.
    return {"data.test_fraction": min(test_fraction, theirs)} if test_fraction and theirs else {}
