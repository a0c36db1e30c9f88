"""Renders a sweep's report, or a comparison of several, from its template."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.ledger.reader import current_state
from orchestrator.ledger.state import SweepState
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report import formatting
from orchestrator.report.page import comparison
from orchestrator.report.page.charts.batches import batch_charts
from orchestrator.report.page.charts.cost import cost_chart
from orchestrator.report.page.charts.curves import learning_curves
from orchestrator.report.page.charts.figures import Chart, colour_of
from orchestrator.report.page.charts.importance import importance_chart
from orchestrator.report.page.charts.parameters import parameter_charts
from orchestrator.report.page.charts.tradeoffs import tradeoff_charts
from orchestrator.report.page.history import SweepHistory, read_histories
from orchestrator.report.page.next_config import next_config
from orchestrator.report.page.winner_config import reproduction

FILE_NAME = "report.html"


def report_html(state: SweepState, folder: SweepFolder) -> str:
    histories, summary = read_histories(folder.ledger), summarise(state, folder)
    ranking, trials = state.ranking(), list(state.trials.values())
    winner = state.winner()
    ranks = {trial.id: rank for rank, trial in enumerate(ranking, start=1)}
    searched = [trial for trial in trials if trial.repeat_of is None]
    alone = {0: SweepHistory("This sweep", state, histories)}
    chart_rows = [
        [*learning_curves(state, histories), cost_chart("cost", alone)],
        [*parameter_charts("parameter", alone), importance_chart(state)],
        tradeoff_charts(alone),
        batch_charts(state, histories),
    ]
    return _render(
        "report.html",
        chart_rows,
        title=f"{state.config['name']}: sweep report",
        subject=f"Sweep {folder.id}",
        state=state,
        summary=summary,
        counts=formatting.outcome_counts(summary),
        winner=winner,
        ranks=ranks,
        ranked=[*ranking, *(trial for trial in searched if trial.id not in ranks)],
        finalists=[trial for trial in ranking if trial.repeats],
        has_reused=any(trial.reused_from for trial in searched),
        next_config=next_config(state),
        has_means=any(trial.mean_score is not None for trial in searched),
        names=formatting.param_names(dict.fromkeys(key for trial in searched for key in trial.params)),
        histories=histories,
        pruned=[trial for trial in trials if trial.outcome not in (None, "completed")],
        reproduction=reproduction(state, winner, histories[winner.id]) if winner else None,
    )


def comparison_html(folders: Sequence[SweepFolder]) -> str:
    """Returns one report that compares the sweeps, running or ended, in the order given."""
    has_one_name = len({folder.path.parent for folder in folders}) == 1
    sweeps = [
        SweepHistory(
            each.path.name if has_one_name else each.id, current_state(each), read_histories(each.ledger)
        )
        for each in folders
    ]
    names = dict.fromkeys(sweep.state.config["name"] for sweep in sweeps)
    return _render(
        "comparison.html",
        comparison.overlaid_charts(sweeps),
        title=f"{', '.join(names)}: {len(sweeps)} sweeps compared",
        subject=f"Sweeps {', '.join(folder.id for folder in folders)}",
        sweeps=sweeps,
        colours=list(map(colour_of, range(len(sweeps)))),
        verdict=comparison.verdict(sweeps),
        obstacles=comparison.obstacles(sweeps),
        results=comparison.results(sweeps),
        winning_values=comparison.winning_values(sweeps),
        differences=comparison.differences(sweeps),
    )


def _render(template: str, chart_rows: list[list[Chart]], **values: Any) -> str:
    page = _environment().get_template(template)
    text = page.render(
        chart_rows=chart_rows,
        figures={chart.id: chart.figure for row in chart_rows for chart in row if chart.figure},
        made_at=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        **values,
    )
    return text.encode(errors="backslashreplace").decode()  # An error's text may hold a lone surrogate.


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(number=formatting.number, count=_count, outcome=formatting.outcome_name)
    environment.filters.update(value=formatting.param_value, params=formatting.short_params)
    environment.filters.update(spread=formatting.spread, space=_space)
    environment.globals.update(origin_of=formatting.origin_of)
    return environment


def _space(space: Choice | Range) -> str:
    if isinstance(space, Range):
        scale = ", log" if space.log else f", in steps of {space.step:g}" if space.step else ""
        return f"{space.min:g} to {space.max:g}{scale}"
    return formatting.short_list(space.values)


def _count(value: float | None) -> str:
    is_whole = value is not None and (value >= 100 or isinstance(value, int))
    return f"{value:,.0f}" if is_whole else formatting.number(value)
