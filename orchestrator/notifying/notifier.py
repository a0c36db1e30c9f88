"""Sends exactly one message for a job, however the job ends."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from orchestrator.config.loader import ConfigSource, LoadedConfig, PythonConfig, peek
from orchestrator.config.uris import redact_text
from orchestrator.config.validation.notify_urls import peek_urls
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.summary import summarise
from orchestrator.ledger.sweep_dir import Locked, SweepFolder
from orchestrator.notifying.delivery import Delivery
from orchestrator.notifying.messages import Message, Messages
from orchestrator.report.formatting import Summary
from orchestrator.report.terminal import Terminal
from orchestrator.signals import Interrupted, Signals
from trials.errors import InputError
from trials.storage import StorageFailed

KILLED = "its process was killed, as by SIGKILL or for lack of memory. What was saved is intact"


class Notifier:
    """Collects the job's message. No later error replaces that of a result."""

    def __init__(self, job: str, messages: Messages, is_on: bool, signals: Signals) -> None:
        self.message: Message | None = None
        self._is_on = is_on
        self._ended_before: list[Any] | None = None
        self._job, self._messages, self._signals = job, messages, signals

    def on_loaded(self, loaded: LoadedConfig) -> None:
        self._messages = replace(
            self._messages,
            job=f"{self._job} {loaded.config.name}",
            redact=loaded.redact,
            tracking_uri=loaded.config.mlflow.tracking_uri,
        )

    def on_resuming(self, folder: SweepFolder) -> None:
        if self._is_on and (state := read_state(folder.ledger)).status in ("completed", "failed"):
            self._ended_before = _result(summarise(state, folder))

    def on_summary(self, summary: Summary, resume_option: str) -> None:
        if self._is_on and _result(summary) != self._ended_before:
            self.message = self._messages.of_sweep(summary, self.is_stopping(), resume_option)

    def on_decision(self, result: dict[str, Any], subject: str, failure: str | None = None) -> None:
        if self._is_on:
            failure = "failure" if failure == "interrupted" and not self.is_stopping() else failure
            self.message = self._messages.of_decision(result, subject, failure)

    def on_error(self, error: BaseException) -> None:
        # The job that holds a lock tells of its own end.
        if self._is_on and self.message is None and not isinstance(error, Locked):
            is_for_users = isinstance(error, InputError | Interrupted | StorageFailed | OSError)
            text = str(error) if is_for_users else f"the driver crashed: {type(error).__name__}: {error}"
            self.message = self._messages.of_error(text, self.is_stopping())

    def is_stopping(self) -> bool:
        return self._signals.received is not None


def _result(summary: Summary) -> list[Any]:
    """Returns what changes if a sweep that had ended does any more work, as when it is extended."""
    return [summary[key] for key in ("status", "best", "device_seconds")]


@contextmanager
def notifying(
    job: str, source: ConfigSource, overrides: Sequence[str], terminal: Terminal, signals: Signals
) -> Iterator[Notifier]:
    """Sends the block's message, or else its error. Enter it before the config is loaded, which may fail."""
    path, text = (source.path, source.text) if isinstance(source, PythonConfig) else (source, None)
    name, urls = path.stem, peek_urls(path, text, overrides)
    with suppress(InputError):
        name = (urls and peek(source, overrides, ["name"]).get("name")) or name
    messages = Messages(f"{job} {name}", None if text else path.absolute(), overrides, redact_text)
    notifier, delivery = Notifier(job, messages, bool(urls), signals), None
    try:
        delivery = Delivery(urls, messages.of_error(KILLED, was_signalled=False)) if urls else None
    except OSError as error:
        terminal.warn(f"notify: the sender cannot start, so nobody will be told: {error.strerror}")

    def send() -> None:
        signals.on_cut_short = None
        if delivery and notifier.message:
            for warning in delivery.send(notifier.message, notifier.is_stopping):
                terminal.warn(warning)

    def send_error(error: Interrupted) -> None:
        notifier.on_error(error)
        send()

    signals.on_cut_short = send_error
    try:
        yield notifier
    except BaseException as error:
        notifier.on_error(error)
        raise
    finally:
        if delivery:
            # A signal now shortens the wait, and leaves the exit status as it is.
            with signals.deferred(), closing(delivery):
                send()
