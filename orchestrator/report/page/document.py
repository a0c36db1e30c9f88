"""Renders the report from its template."""

from datetime import UTC, datetime
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.ledger.state import SweepState
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report import formatting
from orchestrator.report.page.batches import batch_charts
from orchestrator.report.page.curves import learning_curves
from orchestrator.report.page.history import read_histories
from orchestrator.report.page.importance import importance_chart
from orchestrator.report.page.winner_config import reproduction

FILE_NAME = "report.html"


def report_html(state: SweepState, folder: SweepFolder) -> str:
    histories, summary = read_histories(folder.ledger), summarise(state, folder)
    ranking, trials = state.ranking(), list(state.trials.values())
    winner = state.winner()
    ranks = {trial.id: rank for rank, trial in enumerate(ranking, start=1)}
    searched = [trial for trial in trials if trial.repeat_of is None]
    curves = [*learning_curves(state, histories), importance_chart(state)]
    batches = batch_charts(state, histories)
    page = _environment().get_template("report.html")
    text = page.render(
        state=state,
        summary=summary,
        sweep_id=folder.id,
        made_at=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        counts=formatting.outcome_counts(summary),
        winner=winner,
        ranks=ranks,
        ranked=[*ranking, *(trial for trial in searched if trial.id not in ranks)],
        has_means=any(trial.mean_score is not None for trial in searched),
        names=formatting.param_names(dict.fromkeys(key for trial in searched for key in trial.params)),
        histories=histories,
        chart_rows=[curves, batches],
        figures={chart.id: chart.figure for chart in (*curves, *batches) if chart.figure},
        pruned=[trial for trial in trials if trial.outcome not in (None, "completed")],
        reproduction=reproduction(state, winner, histories[winner.id]) if winner else None,
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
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
    return environment


def _count(value: float | None) -> str:
    is_whole = value is not None and (value >= 100 or isinstance(value, int))
    return f"{value:,.0f}" if is_whole else formatting.number(value)
