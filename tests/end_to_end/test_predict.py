"""Runs `predict` as users do. Most cases call it in this process, so that they can inject faults."""

import csv
import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pandas
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

from orchestrator.cli.app import app
from orchestrator.predicting import job, outputs
from orchestrator.predicting.journal import Journal
from orchestrator.predicting.outputs import spreadsheet_cell
from orchestrator.tracking.connection import open_client
from tests.end_to_end.cluster import Cluster
from tests.end_to_end.support import needs_isolation
from tests.trials.inference.support import assert_same, make_texts, save_for
from trials.prediction.model_info import InferenceOptions
from trials.prediction.predictor import Predictor
from trials.tasks.heads.chat import ChatHead

TEXTS = make_texts(30)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_for("text-classification", tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def predict(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "CHUNK_ROWS", 8)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    write_rows(tmp_path / "in.jsonl", TEXTS)

    def predict(model, *options, given="in.jsonl", output="out.jsonl", status=0):
        standard_output = os.dup(1)  # The command takes it for itself.
        try:
            found = app(["predict", str(model), given, "--output", output, *options], standalone_mode=False)
        finally:
            os.dup2(standard_output, 1)
            os.close(standard_output)
        out, err = capfd.readouterr()
        assert (found or 0) == status, err
        return SimpleNamespace(out=out, err=err)

    return predict


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wanted_rows(folder, texts):
    results = Predictor(folder).predict({"text": text} for text in texts)
    return [{"row": at, "text": texts[at - 1], **result} for at, result in enumerate(results, 1)]


def stop_after(monkeypatch, rows):
    append = Journal.append

    def until_full(journal, records):
        if journal.done >= rows:
            raise OSError(28, "No space left on device")
        append(journal, records)

    monkeypatch.setattr(Journal, "append", until_full)


@pytest.mark.parametrize("form", ["csv", "tsv", "json", "jsonl", "parquet"])
def test_each_format_in_and_out(predict, classifier, tmp_path, form):
    frame = pandas.DataFrame({"id": range(30), "Body": TEXTS, "label": "yes"})
    kind = {"tsv": "csv", "jsonl": "json"}.get(form, form)
    shared = {
        "tsv": {"sep": "\t"},
        "json": {"orient": "records"},
        "jsonl": {"orient": "records", "lines": True},
    }
    getattr(frame, f"to_{kind}")(f"rows.{form}", index=False, **shared.get(form, {}))
    options = "--column", "text=body", "--keep", "id", "--keep", "label"
    run = predict(classifier, *options, given=f"rows.{form}", output=f"new/out.{form}")

    found = getattr(pandas, f"read_{kind}")(f"new/out.{form}", **shared.get(form, {}))
    wanted = pandas.DataFrame(wanted_rows(classifier, TEXTS))
    assert list(found)[:6] == ["row", "id", "input_label", "Body", "label", "score"]
    assert found[["id", "Body"]].equals(frame[["id", "Body"]])
    assert list(found["label"].str.lstrip("'")) == list(wanted["label"])
    assert list(found["score"]) == pytest.approx(list(wanted["score"]), abs=1e-4)
    assert "8 of 30 rows" in run.err
    assert "Settled batch size: " in run.out
    assert [path.name for path in (tmp_path / "new").iterdir()] == [f"out.{form}"]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_several_labels_and_their_scores_are_written(predict, classifier, tmp_path, form):
    task = "multi-label-classification"
    predict(classifier, "--task", task, output=f"out.{form}")
    if form == "csv":
        found = pandas.read_csv("out.csv")[["labels", "scores"]].map(json.loads).to_dict("records")
    else:
        found = (
            read_rows(tmp_path / "out.jsonl") if form == "jsonl" else pq.read_table("out.parquet").to_pylist()
        )
    wanted = list(Predictor(classifier, InferenceOptions(task)).predict({"text": text} for text in TEXTS))
    assert_same([{name: row[name] for name in ("labels", "scores")} for row in found], wanted)


SYSTEM, QUESTION = {"role": "system", "content": "w0"}, {"role": "user", "content": "w1\n\nw2"}
ANSWER = {"role": "assistant", "content": "w3"}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = save_for("causal-lm", tmp_path_factory.mktemp("chat"))
    template = "{% for turn in messages %}{{ turn.content }} [EOS] {% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    saved = {"task": "chat", "data": {"columns": {"prompt": "question", "completion": "answer"}}}
    (folder / "score.json").write_text(json.dumps(saved))
    return folder


@pytest.mark.parametrize(
    ("row", "options", "copied"),
    [
        ({"messages": [SYSTEM, QUESTION, ANSWER]}, "", "messages"),
        ({"messages": [ANSWER], "question": QUESTION["content"], "system": "w0"}, "", "question system"),
        (
            {"id": 7, "instruction": "w1", "input": "w2", "system": "w0"},
            "--keep id --keep input",
            "id input instruction system",
        ),
        ({"body": [SYSTEM, QUESTION], "question": "w9"}, "--column prompt=body", "body"),
        (
            {"chosen": [SYSTEM, QUESTION, ANSWER], "rejected": [SYSTEM, QUESTION, ANSWER]},
            "",
            "chosen rejected",
        ),
    ],
)
def test_each_layout_gives_the_model_its_prompt(
    predict, chat_model, tmp_path, monkeypatch, row, options, copied
):
    seen, encode = [], ChatHead.encode
    monkeypatch.setattr(
        ChatHead, "encode", lambda head, rows: seen.extend(rows["messages"]) or encode(head, rows)
    )
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    predict(chat_model, "--max-new-tokens", "2", *options.split())
    assert [json.loads(each) for each in seen] == [[SYSTEM, QUESTION]]
    (found,) = read_rows(tmp_path / "out.jsonl")
    assert isinstance(found.pop("generated_text"), str)
    assert found == {"row": 1} | {name: row[name] for name in copied.split()}


def test_prompts_may_be_lines_or_differ_in_layout_and_a_bad_one_is_named(predict, chat_model, tmp_path):
    (tmp_path / "in.txt").write_text("w1, w2\nw3\n")
    predict(chat_model, "--no-header", "--max-new-tokens", "2", given="in.txt")
    assert [row["messages"] for row in read_rows(tmp_path / "out.jsonl")] == ["w1, w2", "w3"]
    rows = [{"messages": [QUESTION]}, {"text": "w1"}, {"messages": [{"role": "robot", "content": "w1"}]}]
    (tmp_path / "in.json").write_text(json.dumps(rows[:2]))
    predict(chat_model, "--max-new-tokens", "2", given="in.json", output="out.parquet")
    assert pq.read_table("out.parquet")["text"].to_pylist() == [None, "w1"]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    assert (
        "(item 3): column 'messages' has a bad message 1"
        in predict(chat_model, given="in.json", status=2).err
    )
    (tmp_path / "in.csv").write_text("body,id\nw1,1\n")
    assert "Give --column prompt=NAME" in predict(chat_model, given="in.csv", status=2).err


def test_a_winner_reads_the_columns_of_its_training_or_the_roles_own(predict, tmp_path):
    folder = save_for("dual-encoder", tmp_path / "winner")
    saved = {"task": "dual-encoder", "data": {"columns": {"text": "de", "text_pair": "en"}, "max_length": 12}}
    (folder / "score.json").write_text(json.dumps(saved))
    for header, names in {
        "en,de": ["de", "en", "embedding", "pair_embedding", "similarity"],
        "de,other": ["de", "embedding"],
        "other,text": ["text", "embedding"],
    }.items():
        (tmp_path / "rows.csv").write_text(f"{header}\nw1,w2 w3\n")
        predict(folder, given="rows.csv")
        assert list(read_rows(tmp_path / "out.jsonl")[0]) == ["row", *names]


def test_a_hub_name(predict, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    predict("google/bert_uncased_L-2_H-128_A-2")
    assert {len(row["embedding"]) for row in read_rows(tmp_path / "out.jsonl")} == {128}
    assert "no such folder, and the Hub" in predict("sweeps/winner", status=2).err


@needs_isolation
def test_a_registered_model(predict, classifier, tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    shutil.copytree(classifier, tmp_path / "pyfunc" / "artifacts" / "model")
    client = open_client(uri)
    logged = client.create_logged_model(client.create_experiment("e", (tmp_path / "store").as_uri()))
    client.log_model_artifacts(logged.model_id, str(tmp_path / "pyfunc"))
    client.create_registered_model("intents")
    client.create_model_version("intents", f"models:/{logged.model_id}", model_id=logged.model_id)
    client.set_registered_model_alias("intents", "champion", "1")

    predict("models:/intents@champion", "--tracking-uri", "sqlite:///mlflow.db")
    assert_same(read_rows(tmp_path / "out.jsonl"), wanted_rows(classifier, TEXTS))
    os.environ["MLFLOW_TRACKING_URI"] = uri
    assert "alias rival not found" in predict("models:/intents@rival", status=2).err


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_row_too_large_gets_an_error_and_the_others_are_done(
    predict, classifier, tmp_path, monkeypatch, output
):
    monkeypatch.setattr(outputs, "PARQUET_ROWS", 1)
    write_rows(tmp_path / "in.jsonl", ["w1 " * 500, *TEXTS[:5]])
    run = predict(classifier, "--memory-limit", "150kB", output=output, status=4)
    found = getattr(pandas, f"read_{output[4:]}")(output)
    assert list(found["error"].notna()) == list(found["label"].isna()) == [True] + [False] * 5
    assert "1 row failed" in run.err
    assert "row 1: this row does not fit in memory even alone" in run.err


def test_a_file_with_no_header_loses_no_row(predict, classifier, tmp_path):
    (tmp_path / "in.tsv").write_text("".join(f"{at}\t{text}\n" for at, text in enumerate(TEXTS[:3])))
    predict(classifier, "--no-header", "--column", "text=2", "--keep", "1", given="in.tsv")
    found = [(row["column_1"], row["text"]) for row in read_rows(tmp_path / "out.jsonl")]
    assert found == list(zip("012", TEXTS[:3], strict=True))


def test_csv_keeps_text_as_text(predict, classifier, tmp_path):
    texts = ['=HYPERLINK("x")', "007", 'née, "w1"\n;=w2']
    write_rows(tmp_path / "in.jsonl", texts)
    predict(classifier, output="out.csv")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfrow,text,")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == [f"'{texts[0]}", "'007", texts[2]]


def test_which_cells_are_marked_as_text():
    marked = [
        "=1",
        "+44 20",
        "-x",
        "@a",
        " =1",
        "\tx",
        "1e5",
        "1.10",
        "3/4",
        "2024-01-02",
        "9:30 pm",
        "MARCH1",
    ]
    assert [spreadsheet_cell(text) for text in [*marked, "4" * 16]] == [f"'{t}" for t in [*marked, "4" * 16]]
    plain = ["", "a=1", "17", "-1", "0.5", "2 cats", "may", "w1", -0.5, None]
    assert list(map(spreadsheet_cell, plain)) == plain


@pytest.mark.parametrize("damage", [b"", b'{"row":17,"te', b"\0" * 99 + b"\n"])
def test_a_stopped_job_goes_on_after_its_last_whole_row(predict, classifier, tmp_path, monkeypatch, damage):
    with monkeypatch.context() as full_disk:
        stop_after(full_disk, 16)
        assert "No space left on device. 16 rows are saved" in predict(classifier, status=1).err
    assert not (tmp_path / "out.jsonl").exists()
    with (tmp_path / "out.jsonl.partial").open("ab") as journal:
        journal.write(damage)
    assert "Predicting 14 rows" in predict(classifier, "--memory-limit", "1GB").err
    assert_same(read_rows(tmp_path / "out.jsonl"), wanted_rows(classifier, TEXTS))


@pytest.mark.parametrize("changed", ["input", "model", "options"])
def test_a_changed_job_is_refused_until_restarted(predict, classifier, tmp_path, monkeypatch, changed):
    model = shutil.copytree(classifier, tmp_path / "model")
    with monkeypatch.context() as full_disk:
        stop_after(full_disk, 8)
        predict(model, status=1)
    if changed == "input":
        write_rows(tmp_path / "in.jsonl", TEXTS[::-1])
    elif changed == "model":
        weights = (model / "model.safetensors").read_bytes()
        (model / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    options = ["--max-length", "5"] if changed == "options" else []
    assert f"the {changed} changed since this job stopped" in predict(model, *options, status=2).err
    assert "Predicting 30 rows" in predict(model, *options, "--restart").err


def test_a_second_job_on_the_same_output_is_refused(predict, classifier, tmp_path):
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "another job is writing it" in predict(classifier, status=75).err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("body\nw1\n", [], "rows.csv:1: no column named 'text'. Give --column text=NAME. Choose from: body"),
        ("text,id\nw1,1\n", ["--keep", "idd"], "no column named 'idd'. Check --keep. Did you mean id?"),
        ("text\nw1\n", ["--column", "body=text"], "--column: a text-classification model has no role 'body'"),
        ("text\nw1\n", ["--column", "body"], "write ROLE=NAME"),
        ("text\nw1\n", ["--encoding", "klingon"], "Set --encoding to one such as"),
        ("text\nw1\n", ["--delimiter", "ab"], "but --delimiter must be tab"),
        ("data.encoding\nw1\n", [], "Choose from: data.encoding"),
        ("text\nw1\n", ["--memory-limit", "300"], "--memory-limit: '300' is not an amount of memory"),
        ("text\nw1\n", ["--output", "out.xlsx"], "End it in .jsonl, .json, .csv"),
        ("text\nw1\n", ["--output", "rows.csv"], "rows.csv is the input"),
        ("text\n", [], "rows.csv: there are no rows"),
        ("text,id\n" + "w1,1\n" * 20 + "w1,w2,2\n", [], "rows.csv:22: the header has 2 fields"),
    ],
)
def test_bad_input_is_refused_before_any_work(predict, classifier, tmp_path, content, options, message):
    (tmp_path / "rows.csv").write_text(content)
    assert message in predict(classifier, *options, given="rows.csv", status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "rows.csv"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("./nowhere", [], "no such folder"),
        ("in.jsonl", [], "this is a file"),
        ("models:/intents", [], "models:/name@alias"),
        ("models:/intents@champion", [], "Give --tracking-uri"),
        ("models:/intents@champion", ["--tracking-uri", "sqlite:///no.db"], "there is no database"),
    ],
)
def test_a_model_that_cannot_be_found(predict, model, options, message):
    assert message in predict(model, *options, status=2).err


class TwoNodes(Cluster):
    def start(self):
        head = ["--head", f"--port={self.port}", "--num-cpus=0", "--include-dashboard=false"]
        self._start("head", [*head, "--disable-usage-stats"])
        self.wait_until_up("head")
        self.add("small")
        self.wait_until_up("small")


@needs_isolation
def test_killed_alone_and_finished_on_a_cluster_that_cannot_see_the_files(project, classifier):
    model, texts = shutil.copytree(classifier, project.folder / "model"), make_texts(12_000, 4)
    output, journal = project.folder / "out.jsonl", project.folder / "out.jsonl.partial"
    write_rows(project.folder / "in.jsonl", texts)
    command = [sys.executable, "-m", "orchestrator", "predict", model, project.folder / "in.jsonl"]
    command += ["--output", output]

    first = project.start_program(command)
    # The file exists a moment before its heading and first row do.
    first.wait_for(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 1, "the first rows")
    first.process.send_signal(signal.SIGSTOP)
    assert [process.pid for process in project.processes()] == [first.process.pid]  # It has not started Ray.
    first.process.kill()
    first.ends_with(-signal.SIGKILL)
    assert not output.exists()

    cluster = TwoNodes(project.root, project.folder, project.environment)
    try:
        cluster.start()
        second = project.start_program(command, **cluster.environment).ends_with(0)
    finally:
        cluster.close()
    assert "Resuming after row" in second.err
    assert f"on the Ray cluster at {cluster.address}, with up to 1 GPU" in second.err
    assert_same(read_rows(output), wanted_rows(classifier, texts))
