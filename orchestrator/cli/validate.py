"""Defines `validate` and `schema`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.cli.common import Config, Overrides, command, open_config


def validate(config: Config, overrides: Overrides = None) -> None:
    """Check the config and the data, and take one step with each distinct setting."""
    with (
        command(next_step="run it again") as (terminal, signals),
        open_config(config, overrides) as loaded,
        TemporaryDirectory() as scratch,
    ):
        from trials.worker import fork_server

        with fork_server.opened():
            from orchestrator.preflight.inputs import Inputs
            from orchestrator.report.formatting import trial_limit
            from orchestrator.sweep.controller import sampler_and_scheduler
            from orchestrator.sweep.smoke.run import SmokeTest

            sampler_and_scheduler(loaded)
            inputs = Inputs(loaded, Path(scratch))
            inputs.check(terminal.warn)
            smoke = SmokeTest(loaded, inputs, terminal, is_strict=True)
            smoke.run_without_a_sweep(Path(scratch), signals)
        search, metric = loaded.config.search, loaded.config.metric
        plan = f"{search.method} search, {trial_limit(search.max_trials)}, to {metric.goal} {metric.name}"
        terminal.result(f"{config} is valid: {plan}")
        if loaded.is_auto:
            terminal.result(f"The space, to copy and edit:\n{as_section(loaded.resolved()['parameters'])}")
        for splits in inputs.all_splits():
            rows = ", ".join(f"{count:,} {name}" for name, count in splits.rows.items())
            terminal.result(f"Rows: {rows}" + (f". Labels: {len(splits.labels)}" if splits.labels else ""))
        if inputs.example:
            terminal.result(f"A training row, as the model reads it:\n{labelled(inputs.example)}")
        terminal.result(smoke.tally)


def as_section(parameters: dict[str, Any]) -> str:
    lines = [f"  {key}: {json.dumps(entry, ensure_ascii=False)}" for key, entry in parameters.items()]
    return "\n".join(["parameters:", *lines]) if lines else "parameters: {}"


def labelled(texts: list[tuple[str, str]]) -> str:
    """Puts each text's label in the margin, where no text can imitate it, and shows its line breaks."""
    width = max(len(label) for label, _ in texts)
    lines = [(label, line) for label, text in texts for line in text.replace("\n", "\\n\n").split("\n")]
    return "\n".join(f"  {label:>{width}} | {line}" for label, line in lines if line)


def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from orchestrator.config.json_schema import json_schema

    print(json.dumps(json_schema(), indent=2))
