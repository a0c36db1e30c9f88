"""Words the message for each way in which a job can end."""

import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.command_lines import command_line
from orchestrator.report.final_summary import pointers
from orchestrator.report.formatting import Summary, experiment_url, is_server, outcome_counts, printable

Kind = Literal["info", "success", "warning", "failure"]  # Apprise's types
Line = tuple[str, str]

MAX_LINE_LENGTH, MAX_NOTES, MAX_ERROR_LINES = 300, 4, 3
_OF_THE_WINNER = ("Best", "Test")
_NEVER_CUT = ("MLflow", "Folder", "Config")
_DECISION_KINDS: dict[str, Kind] = {"promoted": "success", "rolled_back": "warning"}
# Chat services find mentions and links even in plain text. A metric such as recall@10 is neither.
_MARKUP = re.compile(r"(?<!\w)@(?=\S)|@(?=everyone|here|channel|all|room)|<(?=[^\s=\d])|\](?=\()", re.I)
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True)
class Message:
    kind: Kind
    title: str
    body: str


@dataclass(frozen=True)
class Messages:
    """Holds what is known of the job so far."""

    job: str  # such as "Sweep intents"
    config: Path | None  # None for a dict
    overrides: Sequence[str]
    redact: Callable[[str], str]
    tracking_uri: str | None = None

    def of_sweep(self, summary: Summary, was_signalled: bool, resume: str) -> Message:
        best, status = summary["best"], summary["status"]
        kind: Kind = "warning" if best and best["caveats"] else "success"
        if status == "interrupted":
            kind = "warning" if was_signalled else "failure"
        elif best is None or status == "failed":
            kind = "failure"
        lines = [("Reason", summary["reason"])] if summary["reason"] else []
        lines += self._about(summary, resume, "Folder", "MLflow", "Resume")
        return self._message(kind, f"{status}: {outcome_counts(summary)}", lines)

    def of_decision(self, result: dict[str, Any], subject: str, failure: str | None) -> Message:
        """`result` is what `retrain --json` prints, and `subject` is NAME@ALIAS."""
        decision, version, summary = result["decision"], result["version"], result["sweep"]
        kind, outcome = _DECISION_KINDS.get(decision, "info"), decision.replace("_", " ")
        if failure:
            kind, outcome = ("warning", failure) if failure == "interrupted" else ("failure", "failed")
        alias_state = f"is version {version}" if version else "does not exist yet"
        lines = [("Reason", result["reason"]), ("Model", f"models:/{subject} {alias_state}")]
        if summary:
            lines += self._about(summary, "", "MLflow")
        else:
            lines += self._mlflow(f"/#/models/{quote(subject.rpartition('@')[0], safe='')}")
        return self._message(kind, outcome, lines)

    def of_error(self, text: str, was_signalled: bool) -> Message:
        first = [("Reason", line) for line in self.redact(text).splitlines() if line.strip()]
        lines = _at_most(first, MAX_ERROR_LINES) + ([("Config", str(self.config))] if self.config else [])
        if was_signalled:
            return self._message("warning", "interrupted", lines + self._mlflow())
        return self._message("failure", "failed", lines + self._mlflow())

    def _about(self, summary: Summary, resume: str, *places: str) -> list[Line]:
        """Returns the winner and its caveats, or else why a trial failed, and then the named places."""
        config = self.config or SweepFolder(Path(summary["directory"])).config
        found = pointers(summary, config, self.overrides if self.config else (), resume)
        lines = [each for each in found if each[0] in _OF_THE_WINNER]
        lines += _at_most([each for each in found if each[0] == "Note"], MAX_NOTES)
        if summary["best"] is None:
            ended = (each for each in summary["trials"] if each["outcome"] in ("failed", "collapsed"))
            lines += [(f"Trial {each['trial_id']}", str(each["reason"])) for each in ended][:1]
        return lines + [each for each in found if each[0] in places]

    def _mlflow(self, page: str = "") -> list[Line]:
        if self.tracking_uri and is_server(self.tracking_uri):
            return [("MLflow", experiment_url(self.tracking_uri, None) + page)]
        if self.tracking_uri and self.config:
            return [("MLflow", command_line("ui", self.config, self.overrides))]
        return []

    def _message(self, kind: Kind, outcome: str, lines: list[Line]) -> Message:
        lines = [*lines, ("Host", platform.node())]
        body = (f"{label}: {self._as_text(text, may_cut=label not in _NEVER_CUT)}" for label, text in lines)
        return Message(kind, self._as_text(f"{self.job} {outcome}"), "\n".join(body))

    def _as_text(self, text: str, may_cut: bool = True) -> str:
        """Makes one harmless line. It masks first, because half a secret would not be recognised."""
        line = re.sub(r"\s*\n\s*", " ", self.redact(text).strip())
        if may_cut and len(line) > MAX_LINE_LENGTH:
            line = f"{line[:MAX_LINE_LENGTH]}..."
        return _MARKUP.sub(lambda found: found[0] + _ZERO_WIDTH_SPACE, printable(line))


def _at_most(lines: list[Line], count: int) -> list[Line]:
    return lines if len(lines) <= count else [*lines[:count], (lines[0][0], f"and {len(lines) - count} more")]
