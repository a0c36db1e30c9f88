"""Formats a running or ended sweep as HTML for a notebook's cell."""

import html
from collections.abc import Iterable

from orchestrator.ledger.state import SweepState
from orchestrator.report.final_summary import LEGEND, MAX_ROWS, headline
from orchestrator.report.formatting import Summary, number, origin_of, printable, ranking_rows, short_params
from orchestrator.report.progress import activity, finished_count, live_header, live_trials


def live_html(state: SweepState) -> str:
    rows = [
        [
            _text(trial.id),
            f'<progress max="100" value="{100 * trial.fraction_done:.0f}"></progress>',
            *(_text(number(each)) for each in (trial.score, trial.batch_size, trial.settled_batch_size)),
            _text(activity(trial)),
            _text(origin_of(trial.repeat_of, None) or short_params(trial.params)),
        ]
        for trial in live_trials(state, MAX_ROWS)
    ]
    return _page(_table(live_header(state), rows), _paragraph(finished_count(state)))


def result_html(summary: Summary, pointers: Iterable[tuple[str, str]]) -> str:
    header, rows = ranking_rows(summary)
    more = f"... and {len(rows) - MAX_ROWS} more. " if len(rows) > MAX_ROWS else ""
    return _page(
        *map(_paragraph, headline(summary)),
        _table(header, [list(map(_text, row)) for row in rows[:MAX_ROWS]]),
        _paragraph(more + LEGEND),
        _table([], [[f"<b>{label}</b>", _text(text)] for label, text in pointers]),
    )


def _page(*parts: str) -> str:
    # Without these classes, Jupyter would set the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Takes the header as text, and the rows' cells as HTML."""
    head = _row("th", map(_text, header)) if header else ""
    return f"<table><thead>{head}</thead><tbody>{''.join(_row('td', row) for row in rows)}</tbody></table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{cell}</{tag}>' for cell in cells) + "</tr>"


def _paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def _text(text: str) -> str:
    return html.escape(printable(text))
