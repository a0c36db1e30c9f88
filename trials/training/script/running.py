"""Runs the user's script up to its `trainer.train()`, and for the winner on to its end."""

import gc
import itertools
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from huggingface_hub import constants, get_session
from transformers import Trainer

from trials.batching.patching import replaced
from trials.errors import InputError
from trials.records import Unread
from trials.spec import TRAINER_OUTPUT, TrialSpec
from trials.training.script import log_history
from trials.training.script.arguments import FRESH_START
from trials.training.script.command_line import CommandLine
from trials.training.script.environment import Environment
from trials.training.script.final_evaluation import FinalEvaluation
from trials.training.script.isolation.sandbox import Barred, Sandbox
from trials.training.script.program import Program
from trials.training.script.trainer import adopting
from trials.training.script.trainer_setup import TrainerSetup
from trials.training.script.wandb_config import wandb_config
from trials.training.setup.components import seed

LOOK_AHEAD_SECONDS = 20  # of processor time
USAGE_ERROR = 2  # It is the exit status of a parser that refuses its command line.


class TrainsTwice(InputError):
    pass


class Script(ExitStack):
    """Starts the script in `start`. At the block's end, what the script has not yet done stays undone."""

    def __init__(self, spec: TrialSpec, team: Any = None, keeps_outputs: bool = False) -> None:
        super().__init__()
        self.spec, self.team = spec, team
        self.trainer: Any = None
        self._train_keywords: dict[str, Any] = {}
        self.notices: list[str] = []
        self.final: FinalEvaluation | None = None
        self.is_running = False
        self._sandbox = Sandbox(spec, self.notify, keeps_outputs)
        self._refusal: InputError | None = None
        self._shortened: Callable[..., Any] | None = None

    def start(self) -> Any:
        """Returns the Trainer that the script wants to train."""
        spec, section = self.spec, self.spec.settings.get("script") or {}
        sandbox = self.enter_context(self._sandbox)
        self._program = Program(sandbox.script)
        self._command_line = CommandLine(section, sandbox.own_value)
        self._environment = Environment(section.get("env") or {}, sandbox.own_value)
        self.enter_context(self._program.installed())
        self.enter_context(self._command_line.installed(str(sandbox.script), self._refuse))
        self.enter_context(self._environment.installed(self._refuse))
        self.setup = TrainerSetup(spec, self._own_folder, self.notify)
        self._offer_to_wandb(section.get("args") or {})
        seed(spec)
        self.enter_context(adopting(self))
        self._go_on()
        if self.trainer is None:
            problem = _NO_TRAINING if self.setup.has_trainer else _NO_TRAINER
            raise self._refusal or InputError(f"{spec.task} {problem}")
        self._command_line.refuse_ignored(spec.task)
        self.setup.on_train(self.trainer)
        return self.trainer

    def prepare_training(self, keeps_logs: bool) -> None:
        # A checkpoint is renamed from there, so it must be on the disk of the trial's folder.
        self.trainer.args.output_dir = str(Path(self.spec.directory, TRAINER_OUTPUT))
        Path(self.trainer.args.output_dir).mkdir(parents=True, exist_ok=True)
        if keeps_logs:
            self.trainer.add_callback(log_history.LogHistory(self.spec))

    def train(self, resume_from_checkpoint: str | None = None) -> None:
        """Makes the script's call. The checkpoint goes past a subclass's `train`, which may drop it."""
        stock, calls = Trainer.train, itertools.count()

        def train(trainer: Any, _: Any = None, *args: Any, **kwargs: Any) -> Any:
            if next(calls):
                raise TrainsTwice(f"{self.spec.task} {_TRAINS_TWICE}")
            kwargs.pop("resume_from_checkpoint", None)
            return stock(trainer, resume_from_checkpoint, *args, **kwargs)

        with replaced(Trainer, "train", train):
            self.trainer.train(**self._train_keywords)
        if not next(calls):
            raise InputError(f"{self.spec.task} {_OWN_LOOP}")

    def finish(self) -> None:
        """Runs the rest of the script, as if its `train()` had given the weights that the Trainer now has."""
        self.final = FinalEvaluation(self.trainer)
        with self.final.watching_evaluators():
            self._go_on(log_history.restore(self.trainer, self.spec))

    def test(self, is_trained: bool) -> None:
        """Runs the rest for its test alone, and raises `Barred` in place of an effect outside the job.

        The script may publish its model there. Only a trained one may have effects on the way to its test.
        """

        def is_sealed() -> bool:
            final = self.final
            return final is not None and not final.is_evaluating and (bool(final.metrics) or not is_trained)

        hub, request = get_session(), get_session().send

        def send(*args: Any, **kwargs: Any) -> Any:  # The Hub is only read, since pushes are skipped.
            with self._sandbox.sealed(when=lambda: False):
                return request(*args, **kwargs)

        with self._sandbox.sealed(when=is_sealed), replaced(hub, "send", send):
            self.finish()

    def look_ahead(self, shortened: Callable[..., Any]) -> None:
        """Raises `TrainsTwice` if the script does so before its first effect on anything outside the job.

        Its evaluations are `shortened`, which it may not expect, so any other error proves nothing.
        """
        self._shortened = shortened
        try:
            with self._sealed():
                self.finish()
        except TrainsTwice:
            raise
        except (Exception, SystemExit, Barred):
            return

    def free(self) -> None:
        """Unwinds the script, so that its model can be freed. Its `finally` blocks affect nothing outside."""
        if hasattr(self, "_program"):
            with suppress(Exception, SystemExit, Barred), self._sealed(), self._running():
                self._program.unwind()
        self.trainer = self.final = None
        self.close()
        gc.collect()

    def unread(self, is_resumed: bool) -> Unread:
        """Lists the variables that it has not read. An ignored argument has been refused before."""
        environment, code = self._environment, self._program.code()
        unread, named = environment.texts.keys() - environment.read_by(code), environment.named_in(code)
        # An earlier attempt or another process may have read it.
        if is_resumed or self.setup.settings.has_copies:
            unread -= named
        advice = "Name a variable that it reads before or during its training"
        keys = {name: f"script.env.{name}" for name in sorted(unread)}
        return Unread(dict.fromkeys(keys.values(), advice), [keys[name] for name in keys if name in named])

    def notify(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)
            if self.trainer is not None and self.trainer.reporter is not None:
                self.trainer.reporter.notify(text)

    def own_path(self, path: Any) -> Any:
        return self._sandbox.own_path(path)

    def on_train(self, trainer: Any, keywords: dict[str, Any]) -> Any:
        task = self.spec.task
        if not self._program.is_current:
            self._refuse(f"{task} trains in another thread or process. Call train() in its main thread")
        if self.trainer is not None:
            self._program.fail(TrainsTwice(f"{task} {_TRAINS_TWICE}"))
        if keywords.pop("trial", None) is not None:
            self._refuse(f"{task} runs a search of its own. Call train(), and put the space under parameters")
        if (checkpoint := keywords.pop("resume_from_checkpoint", None)) is True:
            self.notify(FRESH_START)
        elif checkpoint:
            self._refuse(f"{task} resumes from {checkpoint}, {_OWN_CHECKPOINT}")
        self._command_line.note_left_over()
        self.trainer, self._train_keywords = trainer, keywords
        return self._program.suspend()

    def on_evaluate(self, trainer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.final is None or not self.is_running:
            return method(*args, **kwargs)
        return (self._shortened or self.final.run)(trainer, method, args, kwargs)

    def _own_folder(self, folder: Any) -> str:
        if folder:
            self._sandbox.claim(folder)
        return str(self._sandbox.output_dir)

    def _offer_to_wandb(self, named: dict[str, Any]) -> None:
        def own(name: str, value: Any) -> Any:
            return self._sandbox.own_value(name, value) if isinstance(value, str) else value

        def on_read(name: str) -> None:
            self._command_line.take(name)
            self.setup.arguments.note_read(name)

        values = dict(self.spec.settings["training"])
        if rows := values.pop("batch_size", None):
            values |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 1}
        values |= {name: own(name, value) for name, value in named.items()}
        self.enter_context(wandb_config(values, Path(self.enter_context(TemporaryDirectory())), on_read))

    def _refuse(self, problem: str) -> NoReturn:
        self._refusal = InputError(problem)  # Another thread's error does not end the script.
        self._program.fail(self._refusal)

    def _go_on(self, value: Any = None) -> None:
        try:
            with self._running():
                self._program.go_on(value)
        except SystemExit as ended:
            # Hydra, click and the like print an error and exit with a number, which would say nothing.
            if ended.code and isinstance(ended.code, int) and isinstance(ended.__context__, Exception):
                raise ended.__context__ from None
            if ended.code == USAGE_ERROR and self.trainer is None and self._command_line.words:
                raise InputError(f"script.args: {self.spec.task} {_USAGE}") from None
            if ended.code:
                raise

    @contextmanager
    def _running(self) -> Iterator[None]:
        def train(*_: Any, **__: Any) -> NoReturn:
            self._refuse(f"{self.spec.task} {_PAST_ITS_CLASS}")

        with (
            replaced(self, "is_running", True),
            replaced(Trainer, "train", train),
            self.setup.arguments.installed(),
        ):
            yield

    @contextmanager
    def _sealed(self) -> Iterator[None]:
        def give_up(*_: Any) -> None:
            if self._program.is_current:
                raise Barred("the time is up")

        before = signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, LOOK_AHEAD_SECONDS, 1)
        try:
            # A model that is loaded again then comes from the cache.
            with self._sandbox.sealed(), replaced(constants, "HF_HUB_OFFLINE", True):
                yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, before)


_NO_TRAINER = (
    "ended without building a Trainer. It must train with transformers' Trainer or a subclass, in its own "
    "process. If it needs arguments for that, set them under script.args"
)
_NO_TRAINING = (
    "ended without calling train() on its Trainer. If it needs an argument such as do_train for that, set it "
    "under script.args"
)
_USAGE = "exits as its parser does on a wrong argument. Run it by itself with these arguments to see which"
_TRAINS_TWICE = (
    "calls train() a second time, but a trial is one training. Sweep one stage or fold at a time, and choose "
    "it with script.args"
)
_PAST_ITS_CLASS = "calls super().train() outside its Trainer's own train method. Call self.train() there"
_OWN_LOOP = "has a Trainer whose train method does not call super().train(), and a trial needs Trainer's loop"
_OWN_CHECKPOINT = (
    "whose optimizer would replace the trial's settings. To start from its weights, load them as the model"
)
