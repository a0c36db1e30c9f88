"""Edits a sweep's inputs between real trials, each in a process of its own. Only Ray is left out."""

import contextlib
import inspect
import json
import os
import py_compile
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.session import ClusterSession
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import Reported, SweepStarted, TrialCreated
from orchestrator.ledger.state import Attempt, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight import snapshot
from orchestrator.preflight.inputs import Inputs
from tests.orchestrator.support import configured
from tests.trials.tasks.support import make_rows, save_model
from trials.records import Caveat, Ended, Evaluated, Notice, Started
from trials.spec import BASE_MODEL, Settings, TrialSpec
from trials.worker import fork_server
from trials.worker.frozen.device import gpu_failure
from trials.worker.frozen.mirror import Mirror
from trials.worker.input_staging import node_folder
from trials.worker.process import TrialProcess

pytestmark = pytest.mark.slow
OLD, NEW = "a" * 40, "b" * 40
SCRIPT = """
import glob, os, sys
from pathlib import Path
import torch, transformers
{imports}
HERE = Path(__file__).resolve().parent

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {{"loss": (logits[:, 0] - labels).pow(2).mean(), "logits": logits}}

def number(path):
    return float(Path(path).read_text())

def build(settings):
    files, model = settings.get("data.files"), Model(1, 1)
    {body}
    rows = [{{"x": torch.ones(1), "labels": 1.0}}] * 2
    metrics = lambda prediction: {{"quality": value}}
    return dict(model=model, train_dataset=rows, eval_dataset=rows, compute_metrics=metrics)
"""


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    """Yields the file that says where main is, for a cached model whose two commits differ."""
    cache = tmp_path_factory.mktemp("hub")
    repository = cache / "models--org--tiny"
    for commit, eps in ((OLD, 1e-12), (NEW, 0.5)):
        set_epsilon(save_model("bert", repository / "snapshots" / commit), eps)
    (repository / "refs").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with fork_server.opened():
            yield repository / "refs" / "main"


def set_epsilon(model, eps):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"layer_norm_eps": eps}))


class Sweep:
    def __init__(self, root):
        self.root, self.folder, self.session = root, root / "project", None
        self.folder.mkdir()
        self.place = SweepFolder.create(self.folder / "sweeps", "x")

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(str(text))

    def script(self, body, imports="", name="script.py"):
        self.write({name: SCRIPT.format(body=body, imports=imports)})

    def built_in(self, model, **config):
        self.write({"rows.jsonl": "\n".join(map(json.dumps, make_rows("text-classification", 40, 0)))})
        return {"task": "text-classification", "model": model, "data": {"files": "rows.jsonl"}} | {
            "metric": "loss",
            **config,
        }

    def start(self, parameters=None, base_model="", nodes=None, **config):
        self.close()
        training = {"max_steps": 1} | config.pop("training", {})
        loaded = configured(self.folder, parameters or {}, training=training, **config)
        self.store = ArtifactStore(self.place, loaded.config.storage, 1, pytest.fail)
        self.store.open()
        self.inputs = Inputs(loaded, self.store.inputs)
        self.fingerprints = self.inputs.check(base_model=base_model)
        node = {"CPU": 1, "GPU": config.get("resources", {}).get("gpus", 0)}
        # Nodes that an autoscaler has yet to start cannot be asked what they see.
        present = {"node": node} if nodes is None else nodes
        cluster = SimpleNamespace(address=None, on_demand=[] if present else [node], nodes=lambda: present)
        self.session = ClusterSession(loaded, cluster, self.inputs, self.store)
        self.session.first_reads.replay(self.place.ledger)
        self.log(SweepStarted(loaded.resolved(), self.fingerprints, [], None))

    def log(self, *events):
        with contextlib.closing(Ledger(self.place.ledger)) as ledger:
            for event in events:
                ledger.append(event)

    def trial(self, params=None):
        shutil.rmtree(self.store.trial("001"), ignore_errors=True)
        attempt = Attempt(Trial("001", params or {}), "train")
        self.records = assignment = self.session.assign(attempt)
        if not isinstance(assignment, list):
            self.records = []
            with contextlib.closing(TrialProcess()) as process:
                process.begin(assignment)
                while not self.all(Ended):
                    self.records += self.session.record(attempt, process.next_records(1))
        self.log(TrialCreated("001", {}, {}, None), *(Reported("001", each) for each in self.all(Started)))
        return self.all(Ended)[0]

    def score(self, params=None):
        assert self.trial(params) == Ended("completed")
        return self.all(Evaluated)[-1].score

    def all(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    def close(self):
        if self.session is not None:
            self.session.close()
            self.store.close()
            assert not node_folder(self.store.storage).exists()


@pytest.fixture
def sweep(tmp_path):
    with contextlib.closing(Sweep(tmp_path)) as sweep:
        yield sweep


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_NAMED_BYTES", 0)
    monkeypatch.setattr(snapshot, "MAX_UNNAMED_BYTES", 0)


def test_trials_read_the_code_and_the_files_that_the_sweep_began_with(sweep):
    parts = {
        "lib/helper.py": "helper.VALUE",
        "lazy.py": "__import__('lazy').VALUE",
        "../shared/linked.py": "__import__('linked').VALUE",
        "beside.txt": "number('beside.txt') * number(HERE / 'beside.txt')",
        "../data/train.txt": "number(files['train'])",
        "../data/nested/a/b.txt": "number(files['folder'] + '/a/b.txt')",
        "../data/part-1.txt": "sum(map(number, glob.glob(files['shards'][0])))",
        "../data/v1/rows.txt": "number(files['linked'])",
        "../base/config.json": "number(settings['model.name'] + '/config.json')",
    }

    def write(value):
        sweep.write({name: f"VALUE = {value}" if name.endswith(".py") else value for name in parts})

    write(1)
    (sweep.folder / "linked.py").symlink_to("../shared/linked.py")
    (sweep.root / "data" / "latest").symlink_to("v1")
    sweep.script(f"value = {' + '.join(parts.values())}", "from lib import helper")
    files = {"train": "../data/train.txt", "folder": "../data/nested", "linked": "../data/latest/rows.txt"}
    sweep.start(data={"files": files | {"shards": ["../data/part-*.txt"]}}, model={"name": "../base"})
    write(100)
    sweep.write({"script.py": "raise SystemExit", "../data/part-2.txt": 100, "../data/v2/rows.txt": 100})
    (sweep.root / "data" / "latest").unlink()
    (sweep.root / "data" / "latest").symlink_to("v2")
    assert [sweep.score(), sweep.score()] == [len(parts)] * 2
    assert not sweep.all(Caveat)


def test_a_package_outside_the_configs_folder_is_frozen_too(sweep, monkeypatch):
    sweep.write({"../src/elsewhere/__init__.py": "", "../src/elsewhere/rate.py": "VALUE = 1"})
    sweep.script("from elsewhere.rate import VALUE as value", name="../src/elsewhere/train.py")
    monkeypatch.syspath_prepend(sweep.root / "src")
    sweep.start(task="elsewhere.train:build")
    for name in ("elsewhere", "elsewhere.train"):
        del sys.modules[name]
    sweep.write({"../src/elsewhere/rate.py": "VALUE = 100"})
    assert sweep.score() == 1


def test_a_script_still_reaches_what_is_not_copied_and_keeps_what_it_writes(sweep):
    sweep.write({"../up.txt": 1, ".hidden": 1, "sweeps/teacher.txt": 1, "../data/a": 1, "../data/b": 1})
    sweep.write({"runs.log": "before\n", "count": 0, ".cache/state": 0, "both.txt": "before"})
    reads = "'../up.txt', '.hidden', 'sweeps/teacher.txt', Path(files['a']).with_name('b')"
    lines = [
        f"value = sum(map(number, [{reads}]))",
        "print('trial', file=open('runs.log', 'a'), flush=True)",
        f"Path('{sweep.folder}/count').write_text(str(number('{sweep.folder}/count') + 1))",
        "os.makedirs('out', exist_ok=True); Path('out/a.txt').write_text('made')",
        "number('.cache/state'); Path('.cache/draft').write_text(str(os.getpid()))",
        "os.replace('.cache/draft', '.cache/state')",
        "Path('both.txt').write_text('by a trial')",
    ]
    sweep.script("; ".join(lines))
    sweep.start(data={"files": {"a": "../data/a"}})
    assert [sweep.score(), sweep.score()] == [4, 4]
    assert not sweep.all(Caveat)
    assert not any(each.is_symlink() for each in sweep.place.path.rglob("*"))
    sweep.write({"both.txt": "by the user"})
    sweep.close()
    expected = {"runs.log": "before\ntrial\ntrial\n", "out/a.txt": "made", "count": "2.0"}
    expected |= {"both.txt": "by the user", "both.txt.from-trials": "by a trial"}
    assert {name: (sweep.folder / name).read_text() for name in expected} == expected


@pytest.mark.parametrize(
    "listing",
    [
        "[name for _, _, names in os.walk(top) for name in names]",
        "Path(top).rglob('*.txt')",
        "__import__('fsspec').filesystem('file').find(top)",
    ],
    ids=["walk", "rglob", "fsspec"],
)
def test_a_script_that_walks_a_folder_finds_what_the_snapshot_left_out(sweep, monkeypatch, listing):
    monkeypatch.setattr(snapshot.Snapshot.add_code, "__defaults__", (20,))
    images = [f"{kind}/deep/{at}.txt" for kind in "abc" for at in range(8)]
    sweep.write({f"{top}/{name}": 1 for top in ("images", "../data") for name in images})
    sweep.write({"../data/rows.txt": 1})
    (sweep.folder / "images" / "a" / "loop").symlink_to("..")
    count = f"sum(str(each).endswith('.txt') for top in ('images', '../data') for each in {listing})"
    sweep.script(f"value = {count}; Path('../data/a/made').write_text('1')")
    sweep.start(data={"files": {"train": "../data/rows.txt"}})
    assert [sweep.score(), sweep.score()] == [2 * len(images) + 1] * 2
    sweep.close()
    assert (sweep.root / "data/a/made").exists()
    assert [each.name for each in sweep.root.rglob("*") if each.is_symlink()] == ["loop"]


def test_the_links_that_a_script_makes_are_kept_as_its_files_are(sweep):
    sweep.write({"old.txt": 1})
    (sweep.folder / "mine").symlink_to("old.txt")
    lines = [
        "os.makedirs('cache'); Path('cache/blob').write_text('2'); value = 1",
        "os.symlink('blob', 'cache/relative'); os.symlink(HERE / 'cache', 'absolute')",
    ]
    sweep.script("; ".join(lines))
    sweep.start()
    sweep.score()
    sweep.close()
    links = {name: str((sweep.folder / name).readlink()) for name in ("mine", "cache/relative", "absolute")}
    assert links == {"mine": "old.txt", "cache/relative": "blob", "absolute": str(sweep.folder / "cache")}


@pytest.mark.usefixtures("nothing_is_small")
def test_a_large_file_that_a_script_sets_aside_and_writes_anew_is_not_lost(sweep):
    sweep.write({"best.bin": "old"})
    sweep.script("os.rename('best.bin', 'backup.bin'); Path('best.bin').write_text('new'); value = 1")
    sweep.start()
    sweep.score()
    sweep.close()
    kept = {each.name: each.read_text() for each in sweep.folder.glob("*.bin*")}
    assert kept == {"best.bin": "old", "backup.bin": "old", "best.bin.from-trials": "new"}


def test_an_output_that_cannot_be_returned_whole_leaves_the_original_as_it_was(sweep, monkeypatch):
    def fills_the_disk(source, target):
        Path(target).write_text("be")
        raise OSError("No space left on device")

    sweep.write({"results.csv": "before\n"})
    sweep.script("print('trial', file=open('results.csv', 'a'), flush=True); value = 1")
    sweep.start()
    sweep.score()
    monkeypatch.setattr(shutil, "move", fills_the_disk)
    sweep.close()
    assert {each.name: each.read_text() for each in sweep.folder.glob("*results*")} == {
        "results.csv": "before\n"
    }


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("opened", ["files['train']", "'beside.txt'", "'../up.txt'"])
def test_a_file_that_is_not_copied_stops_the_sweep_if_it_changes(sweep, opened):
    name = {"files['train']": "../data/rows.txt"}.get(opened, opened.strip("'"))
    sweep.write({"../data/rows.txt": 1, name: 1})
    sweep.script(f"value = number({opened})")
    sweep.start(data={"files": {"train": "../data/rows.txt"}})
    assert sweep.score() == 1
    path = (sweep.folder / name).resolve()
    path.touch()
    assert sweep.score() == 1
    before = path.stat()
    path.write_text("2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    ended = sweep.trial()
    assert (ended.fault, sweep.all(Evaluated)) == ("setup", [])
    assert ended.reason.startswith(str(path)) and "has changed since the sweep began" in ended.reason


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize(("left", "fault"), [("2", "setup"), ("1", "crash")])
def test_a_change_while_a_trial_reads_gives_no_score_even_if_it_is_undone(sweep, left, fault):
    sweep.write({"rows.txt": 1})
    live = f"Path('{sweep.folder}/rows.txt')"
    sweep.script(f"{live}.write_text('2'); value = number(files['train']); {live}.write_text('{left}')")
    sweep.start(data={"files": {"train": "rows.txt"}})
    ended = sweep.trial()
    assert (ended.fault, sweep.all(Evaluated)) == (fault, [])
    assert str(sweep.folder / "rows.txt") in ended.reason


def test_a_trial_that_overwrites_its_input_stops_the_sweep_and_spares_the_original(sweep):
    sweep.write({"rows.txt": 1})
    sweep.script("Path(files['train']).write_text('2'); value = 1")
    sweep.start(data={"files": {"train": "rows.txt"}})
    assert f"a trial has changed its input {sweep.folder}/rows.txt" in sweep.trial().reason
    sweep.close()
    assert (sweep.folder / "rows.txt").read_text() == "1"


@pytest.mark.usefixtures("nothing_is_small")
def test_a_change_that_need_not_matter_is_said_and_stops_nothing(sweep):
    sweep.write({"unrelated.bin": 1})
    sweep.script("value = 1")
    sweep.start()
    sweep.score()
    sweep.write({"unrelated.bin": 22})
    assert sweep.score() == 1
    assert any(
        each.text.startswith(f"{sweep.folder}/unrelated.bin has changed") for each in sweep.all(Notice)
    )


@pytest.mark.parametrize(
    "code",
    ["sys.path.append('{}'); from late import VALUE as value", "value = int(open('{}/late.py').read()[8:])"],
)
def test_a_file_or_module_from_elsewhere_that_the_build_reads_stops_the_sweep_if_it_changes(sweep, code):
    far = sweep.root / "far" / "late.py"
    sweep.script(code.format(far.parent))
    sweep.start()
    sweep.write({far: "VALUE = 1"})
    py_compile.compile(far)
    assert sweep.score() == 1
    sweep.write({far: "VALUE = 22"})
    py_compile.compile(far)
    ended = sweep.trial()
    assert (ended.fault, sweep.all(Evaluated)) == ("setup", [])
    assert ended.reason.startswith(f"{far}, which the script reads, has changed")


AS_A_SCRIPT = """
Path("out").mkdir(exist_ok=True)
torch.save(1, "out/model.pt")
with open("log.txt", "a") as log:
    log.write("trial")
os.system("echo trial > sub/made.txt")
arguments = transformers.TrainingArguments("out")
transformers.Trainer(args=arguments, **build({})).train()
"""


@pytest.mark.usefixtures("nothing_is_small")
def test_a_scripts_reads_are_verified_through_its_private_folder_and_its_writes_never_return(sweep):
    text = SCRIPT.format(imports="", body="value = number('sub/beside.txt') + torch.load('out/model.pt')")
    sweep.write(
        {"train.py": text + AS_A_SCRIPT, "sub/beside.txt": 1, "out/model.pt": "old", "log.txt": "old"}
    )
    sweep.start(task="train.py")
    assert sweep.score() == 2
    sweep.write({"log.txt": "a plain run's"})
    assert sweep.score() == 2
    sweep.write({"sub/beside.txt": 5})
    assert "sub/beside.txt, which the script reads, has changed" in sweep.trial().reason
    sweep.close()
    sweep.session = None
    assert [(sweep.folder / each).read_text() for each in ("out/model.pt", "log.txt")] == [
        "old",
        "a plain run's",
    ]
    assert not (sweep.folder / "sub/made.txt").exists()


def test_the_weights_of_a_local_model_that_a_script_names_itself_are_verified(sweep):
    weights = save_model("bert", sweep.root / "base") / "model.safetensors"
    sweep.script("value = transformers.AutoModel.from_pretrained('../base').pooler.dense.bias.sum().item()")
    sweep.start()
    assert sweep.score() == 0
    save_file({name: each + 1 for name, each in load_file(weights).items()}, weights)
    ended = sweep.trial()
    assert (ended.fault, sweep.all(Evaluated)) == ("setup", [])
    assert ended.reason.startswith(f"{weights}, which the script reads, has changed")


def test_a_file_that_is_first_read_late_gives_a_caveat_and_a_trials_own_gives_none(sweep):
    far = sweep.root / "far" / "references.txt"
    lines = [
        "torch.save(os.getpid(), 'own.pt'); torch.load('own.pt')",
        f"value = type('Late', (float,), dict(__float__=lambda _: number('{far}')))()",
    ]
    sweep.script("; ".join(lines))
    sweep.start()
    for value in (1, 2):
        sweep.write({far: value})
        assert sweep.score() == value
    assert sweep.all(Caveat) == [Caveat(f"{far} has changed since earlier trials read it")]


def test_a_resume_takes_the_mended_code_and_says_which_other_file_differs(sweep):
    sweep.write({"beside.txt": 1})
    # A library that inspects its stack opens the driver's source, which is no input.
    sweep.script(f"value = number('beside.txt'); open('{inspect.getfile(ClusterSession)}').close()")
    sweep.start()
    code, _ = sweep.fingerprints["code"], sweep.score()
    assert list(sweep.session.first_reads.files) == [f"{sweep.folder}/beside.txt"]
    sweep.write({"beside.txt": 2})
    sweep.script("value = 10 * number('beside.txt')")
    sweep.start()
    assert sweep.score() == 20 and sweep.fingerprints["code"] != code
    assert sweep.all(Caveat) == [
        Caveat(f"{sweep.folder}/beside.txt has changed since earlier trials read it")
    ]


@pytest.mark.usefixtures("nothing_is_small")
def test_nodes_that_cannot_see_the_files_get_the_large_ones_too(sweep):
    sweep.write({"../data/rows.txt": 1, "deep/beside.txt": 1})
    sweep.script("value = number(files['train']) + number('deep/beside.txt')")
    sweep.start(data={"files": {"train": "../data/rows.txt"}}, nodes={})
    for folder in ("../data", "deep"):
        shutil.rmtree(sweep.folder / folder)
    assert sweep.score() == 2


def test_a_local_base_model_and_an_optimizers_module_are_frozen(sweep):
    model = save_model("bert", sweep.folder / "model")
    sweep.write({"own.py": "import torch\nclass Step(torch.optim.SGD): pass"})
    sweep.start(**sweep.built_in("./model", training={"optim": "own:Step"}))
    first = sweep.score()
    set_epsilon(model, 0.5)
    sweep.write({"own.py": "raise SystemExit"})
    assert sweep.score() == first
    assert "code" in sweep.fingerprints


def test_a_template_file_and_the_base_that_retrain_scores_against_are_frozen(tmp_path):
    named = {"name": tmp_path / "base.json", "chat_template": tmp_path / "mine.jinja"}
    frozen = snapshot.Snapshot(tmp_path / "snapshot", [])
    for path in named.values():
        path.write_text("first")
        frozen.add_input(str(path))
    frozen.take()
    for path in named.values():
        path.write_text("later")
    model = {key: str(path) for key, path in named.items()}
    spec = TrialSpec("", Settings({"model": model, BASE_MODEL: model}), None, "loss", "minimize", "", "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path_hooks", list(sys.path_hooks))
        entered = Mirror(tmp_path / "node", tmp_path / "snapshot").enter(spec).settings
    assert [Path(each).read_text() for part in entered.values() for each in part.values()] == ["first"] * 4


def test_a_kept_adapter_names_the_users_own_base_model(sweep):
    base = save_model("bert", sweep.folder / "base")
    lines = [
        "import peft; value = 1",
        "base = transformers.AutoModel.from_pretrained(settings['model.name'])",
        "adapter = peft.get_peft_model(base, peft.LoraConfig(target_modules=['query']))",
        f"adapter.save_pretrained('{sweep.place.model('002')}')",
    ]
    sweep.script("; ".join(lines))
    sweep.start(model={"name": "./base"})
    sweep.score()
    sweep.store.restore_paths(SimpleNamespace(ranking=lambda: [Trial("002", {})], finalists=list))
    saved = json.loads((sweep.place.model("002") / "adapter_config.json").read_text())
    assert saved["base_model_name_or_path"] == str(base)


def test_a_hub_model_stays_at_its_commit_when_main_moves_and_after_a_resume(sweep, hub):
    hub.write_text(OLD)
    save_model("bert", sweep.folder / "model")
    space, config = {"model.name": ["./model", "org/tiny"]}, sweep.built_in({})
    sweep.start(space, **config)
    first, recorded = sweep.score({"model.name": "org/tiny"}), sweep.fingerprints
    assert recorded["base model"].split()[1] == OLD
    hub.write_text(NEW)
    assert sweep.score({"model.name": "org/tiny"}) == first
    sweep.start(space, recorded["base model"], **config)
    assert (sweep.fingerprints, sweep.score({"model.name": "org/tiny"})) == (recorded, first)
    sweep.start(space, **config)
    assert sweep.score({"model.name": "org/tiny"}) != first


def test_a_hub_model_that_a_script_names_itself_stays_at_its_commit(sweep, hub):
    hub.write_text(OLD)
    sweep.script("value = transformers.AutoModel.from_pretrained('org/tiny').config.layer_norm_eps")
    sweep.start()
    assert sweep.score() == 1e-12
    hub.write_text(NEW)
    assert sweep.score() == 1e-12
    sweep.start()
    assert sweep.score() == 1e-12
    assert sweep.all(Started)[0].facts["hub_commits"] == f"org/tiny@{OLD}"
    (ended,) = sweep.session.first_reads.checked([Started(8, 0, {}, {"org/tiny@main": NEW})])
    assert ended.fault == "crash"


@pytest.mark.parametrize("is_small", [True, False])
def test_rows_that_are_first_split_in_a_later_trial_are_those_of_the_start(sweep, request, is_small):
    if not is_small:
        request.getfixturevalue("nothing_is_small")
    save_model("bert", sweep.folder / "model")
    config, space = sweep.built_in("./model"), {"data.validation_fraction": {"min": 0.2, "max": 0.5}}
    sweep.start(space, **config)
    rows = sweep.folder / "rows.jsonl"
    rows.write_text("\n".join(rows.read_text().splitlines()[:30]))
    late = {"data.validation_fraction": 0.3}
    if is_small:
        assert sum(sweep.inputs.splits(late).rows.values()) == 40
    else:
        ended = sweep.trial(late)
        assert ended.fault == "setup" and f"the rows of {rows} have changed" in ended.reason


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine whose torch has no GPU")
def test_a_trial_that_was_given_a_gpu_does_not_train_on_the_cpu(sweep):
    sweep.script("value = 1")
    sweep.start(resources={"gpus": 1})
    ended = sweep.trial()
    assert (ended.fault, sweep.all(Started)) == ("setup", [])
    assert "was given a GPU" in ended.reason and "resources.gpus: 0" in ended.reason
    assert torch.backends.cuda.is_built() or "is built without CUDA" in ended.reason


def test_an_old_driver_and_a_trainer_that_chooses_the_cpu_are_named(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    assert "driver on your system is too old (found version 11040). Check" in gpu_failure(0.5).reason
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert "its Trainer has chosen the CPU" in gpu_failure(1, "cpu").reason
    assert gpu_failure(1, "NVIDIA A100") is gpu_failure(0, "cpu") is None
