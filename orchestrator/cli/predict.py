"""Defines `predict`, the command for batch inference."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import Status, command, option
from trials.errors import InputError
from trials.units import parse_bytes

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a Hub name or models:/name@alias.")]
Input = Annotated[Path, typer.Argument(metavar="INPUT", help="A CSV, TSV, JSON, JSON Lines or Parquet file.")]
Output = Annotated[Path, option("--output", "FILE", "Ends in .jsonl, .json, .csv, .tsv or .parquet.")]
Task = Annotated[str | None, option("--task", "NAME", "A built-in task. By default, the model's own.")]
Columns = Annotated[list[str] | None, option("--column", "ROLE=NAME", "A role's column. Repeatable.")]
Keep = Annotated[list[str] | None, option("--keep", "NAME", "Copy a column to the output. Repeatable.")]
Limit = Annotated[str | None, option("--memory-limit", "SIZE", "For each device, such as 2GB.")]
MaxLength = Annotated[int | None, option("--max-length", "TOKENS", "Truncate longer texts.", min=2)]
Prefix = Annotated[str | None, option("--prefix", "TEXT", "Put before each text.")]
NewTokens = Annotated[int | None, option("--max-new-tokens", "TOKENS", "Of a generated text.", min=1)]
Beams = Annotated[int | None, option("--num-beams", "COUNT", "For beam search.", min=1)]
Encoding = Annotated[str | None, option("--encoding", "NAME", "The input's, if it is not detected.")]
Delimiter = Annotated[str | None, option("--delimiter", "CHARACTER", "The input's, if it is not detected.")]
TrackingUri = Annotated[str | None, option("--tracking-uri", "URI", "By default, MLFLOW_TRACKING_URI.")]
RayAddress = Annotated[str | None, option("--ray-address", "HOST:PORT", "A cluster, or local for none.")]
Restart = Annotated[bool, typer.Option("--restart", help="Discard an interrupted job's rows.")]
NoHeader = Annotated[bool, typer.Option("--no-header", help="The first line is a row. Columns count from 1.")]


def predict(
    model: Model,
    input_file: Input,
    output: Output,
    task: Task = None,
    columns: Columns = None,
    keep: Keep = None,
    memory_limit: Limit = None,
    max_length: MaxLength = None,
    prefix: Prefix = None,
    max_new_tokens: NewTokens = None,
    num_beams: Beams = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    tracking_uri: TrackingUri = None,
    ray_address: RayAddress = None,
    restart: Restart = False,
    no_header: NoHeader = False,
) -> None:
    """Predict every row of a file. Run it again to continue an interrupted job."""
    with command() as (terminal, _):
        limit, mapped = _limit(memory_limit), _mapped(columns or [])

        from orchestrator.predicting.inputs import ReadOptions
        from orchestrator.predicting.job import PredictRequest, Unfinished, run_job
        from trials.prediction.model_info import InferenceOptions

        options = InferenceOptions(task or "", max_length, prefix, max_new_tokens, num_beams)
        read_options = ReadOptions(mapped, keep or (), encoding, delimiter, header=not no_header)
        request = PredictRequest(
            model, input_file, output, options, read_options, limit, tracking_uri, ray_address, restart
        )
        try:
            failed = run_job(request, terminal)
        except Unfinished as error:
            terminal.say(str(error))
            raise typer.Exit(Status.FAILURE) from None
    if failed:
        raise typer.Exit(Status.ROWS_FAILED)


def _limit(given: str | None) -> int | None:
    try:
        return None if given is None else parse_bytes(given)
    except ValueError as error:
        raise InputError(f"--memory-limit: {error}") from None


def _mapped(pairs: list[str]) -> dict[str, str]:
    mapped = {}
    for pair in pairs:
        role, _, name = pair.partition("=")
        if not name:
            raise InputError(f"--column {pair}: write ROLE=NAME, such as text={role or 'body'}")
        mapped[role.strip()] = name
    return mapped
