"""The chat task: its loss, its template's sources, its truncated rows and its answers."""

import json
import math

import pytest
import torch
import transformers
from torch.nn import functional

from orchestrator.cli.common import open_config
from orchestrator.cli.validate import labelled
from orchestrator.preflight.inputs import Inputs
from tests.trials.tasks.conversations import CALL, assistant, real_template, system, tokenizer_for, user
from tests.trials.tasks.support import make_spec, make_trainer, notices, run, save_as, scoring_spec
from trials import records
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions
from trials.prediction.predictor import Predictor
from trials.scoring.per_example import per_example_stats
from trials.tasks.chat import Chat
from trials.training import jobs
from trials.training.setup.components import built_in_components

OWN_TEMPLATE = ("model.chat_template=null", "data.max_length=256")
ROWS = [
    {"messages": [system("Be brief."), user("What is two and two?"), assistant("It is four.")]},
    {
        "messages": [
            system("Be brief."),
            user("four"),
            assistant("four"),
            user("Say it again."),
            assistant("four"),
        ]
    },
]
# Each row as its template writes it. What stands between two asterisks is the assistant's.
WRITTEN = {
    "smollm2": [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat is two and two?<|im_end|>\n"
        "<|im_start|>assistant\n*It is four.<|im_end|>*",
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nfour<|im_end|>\n"
        "<|im_start|>assistant\n*four<|im_end|>*\n<|im_start|>user\nSay it again.<|im_end|>\n"
        "<|im_start|>assistant\n*four<|im_end|>*",
    ],
    "gemma3": [
        "<s><start_of_turn>user\nBe brief.\n\nWhat is two and two?<end_of_turn>\n"
        "<start_of_turn>model\n*It is four.<end_of_turn>*",
        "<s><start_of_turn>user\nBe brief.\n\nfour<end_of_turn>\n<start_of_turn>model\n*four<end_of_turn>*\n"
        "<start_of_turn>user\nSay it again.<end_of_turn>\n<start_of_turn>model\n*four<end_of_turn>*",
    ],
    "mistral": [
        "<s> [INST] Be brief.\n\nWhat is two and two? [/INST]* It is four.</s>*",
        "<s> [INST] Be brief.\n\nfour [/INST]* four</s>* [INST] Say it again. [/INST]* four</s>*",
    ],
    "qwen3": [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat is two and two?<|im_end|>\n"
        "<|im_start|>assistant\n*<think>\n\n</think>\n\nIt is four.<|im_end|>*",
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nfour<|im_end|>\n"
        "<|im_start|>assistant\n*four<|im_end|>*\n<|im_start|>user\nSay it again.<|im_end|>\n"
        "<|im_start|>assistant\n*<think>\n\n</think>\n\nfour<|im_end|>*",
    ],
}


def save_with(template, folder):
    shapes = {"num_key_value_heads": 2, "initializer_range": 0.3, "max_position_embeddings": 256}
    return save_as("LlamaForCausalLM", folder, tokenizer_for(template), **shapes)


def chat_spec(folder, model, *overrides, rows=ROWS):
    return make_spec(folder / "trial", "chat", model, *OWN_TEMPLATE, *overrides, train=rows, validation=rows)


@pytest.mark.parametrize("name", WRITTEN)
def test_the_loss_is_the_assistants_by_an_independent_computation(tmp_path, name):
    base = save_with(real_template(name), tmp_path / "base")
    trainer = make_trainer(chat_spec(tmp_path, base, "training.predict_with_generate=false"))
    model, tokenizer = transformers.LlamaForCausalLM.from_pretrained(base), trainer.processing_class
    logits, targets = [], []
    for text in WRITTEN[name]:
        whole = tokenizer(text.replace("*", ""), add_special_tokens=False, return_offsets_mapping=True)
        is_marked = [at % 2 == 1 for at, piece in enumerate(text.split("*")) for _ in piece]
        mask = torch.tensor([is_marked[start] for start, _ in whole["offset_mapping"]])[1:]
        ids = torch.tensor(whole["input_ids"])
        logits.append(model(ids[None]).logits[0, :-1][mask])
        targets.append(ids[1:][mask])
    loss = functional.cross_entropy(torch.cat(logits), torch.cat(targets)).item()
    found = trainer.evaluate()
    assert found["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert found["eval_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert "eval_chrf" not in found
    batch = trainer.data_collator(list(trainer.train_dataset))
    assert trainer.compute_loss(trainer.model, batch).item() == pytest.approx(loss, rel=1e-5)


@pytest.fixture(scope="module")
def winner(tmp_path_factory):
    """Teaches a base model Qwen3's template, whose end token is not its eos, and one answer by heart."""
    folder = tmp_path_factory.mktemp("winner")
    tokenizer = tokenizer_for(real_template("qwen3"))
    tokenizer.chat_template = None
    base = save_as("LlamaForCausalLM", folder / "base", tokenizer, num_key_value_heads=2)
    (folder / "qwen.jinja").write_text(real_template("qwen3"))
    training = ["training.optim=adamw_torch", "training.learning_rate=0.03", "training.max_steps=60"]
    wrong = {"messages": [*ROWS[0]["messages"][:-1], assistant("It is five.")]}
    spec = make_spec(
        folder,
        "chat",
        base,
        *training,
        *("model.chat_template=qwen.jinja", "model.generation=null", "data.max_length=128"),
        *("training.predict_with_generate=false", "metric=exact_match"),
        train=ROWS[:1],
        validation=[ROWS[0], wrong],
    )
    progress = [each.metrics for each in run(jobs.train, spec) if isinstance(each, records.Progress)]
    return spec, next(each for each in progress if "eval_loss" in each)


def test_the_winner_answers_alike_in_the_sweep_in_retrain_in_predict_and_in_a_pipeline(winner):
    spec, scores = winner
    assert scores["eval_exact_match"] == 0.5 and 50 < scores["eval_chrf"] < 100
    assert per_example_stats(scoring_spec(spec, "exact_match")).tolist() == [True, False]
    assert list(Predictor(spec.model_dir).predict(ROWS[:1])) == [{"generated_text": "It is four."}]
    pipe = transformers.pipeline("text-generation", str(spec.model_dir))
    answer = pipe(ROWS[0]["messages"][:-1])[0]["generated_text"][-1]
    assert answer["content"] == "<think>\n\n</think>\n\nIt is four."
    saved = transformers.GenerationConfig.from_pretrained(spec.model_dir)
    assert (saved.max_new_tokens, saved.do_sample) == (256, False)


def test_retrain_reads_a_model_with_its_own_template(winner):
    spec, scores = winner
    scoring = scoring_spec(spec, "loss")
    scoring.settings["model"]["chat_template"] = "plain"
    assert Chat.metrics["loss"].score(per_example_stats(scoring)) == pytest.approx(
        scores["eval_loss"], rel=1e-4
    )


def test_retrain_does_not_favour_a_template_that_leaves_less_room_for_the_answer(tmp_path):
    long = {"messages": [user("four"), assistant("four " * 200)]}
    bases = [save_with(real_template(name), tmp_path / name) for name in ("smollm2", "mistral")]
    specs = [
        chat_spec(base, base, "data.max_length=128", "metric=loss", rows=[ROWS[0], long]) for base in bases
    ]
    wordy, terse = map(per_example_stats, specs)
    assert wordy[1, 1] < terse[1, 1]
    assert [each[:, 0].tolist() for each in Chat.comparable_losses(wordy, terse)] == [
        [wordy[0, 0]],
        [terse[0, 0]],
    ]
    assert all((each == wordy).all() for each in Chat.comparable_losses(wordy, wordy))
    with pytest.raises(InputError, match="truncates every held-out row"):
        Chat.comparable_losses(wordy[1:], terse[1:])


def test_a_long_prompt_is_cut_only_on_request(winner):
    def length(**options):
        head = Predictor(winner[0].model_dir, InferenceOptions(**options))._head
        return len(head.encode({"messages": [json.dumps([user("four " * 2000)])]})["input_ids"][0])

    assert (length(), length(max_length=50)) == (2048 - 256, 50)


def test_any_instruct_model_predicts_and_a_refused_row_gets_an_error(tmp_path):
    options = InferenceOptions(task="chat", max_new_tokens=2)
    predictor = Predictor(save_with(real_template("gemma"), tmp_path / "instruct"), options)
    good, bad = predictor.predict([{"messages": [user("four")]}, ROWS[0]])
    assert "generated_text" in good and "System role not supported" in bad["error"]
    with pytest.raises(InputError, match="has no chat template"):
        Predictor(save_with(None, tmp_path / "base"), options)


@pytest.mark.parametrize("generation", ["do_sample: true", "repetition_penalty: 1.5", "num_beams: 2"])
def test_answers_do_not_depend_on_memory(spec_for, generation):
    spec = spec_for("chat", f"model.generation={{max_new_tokens: 4, {generation}}}")
    ample, squeezed = make_trainer(spec), make_trainer(spec, max_rows=3)
    one, other = (trainer.predict(trainer.eval_dataset).predictions[-1] for trainer in (ample, squeezed))
    assert (one == other).all() and len({row.tobytes() for row in one}) > 1
    assert squeezed.oom_count > 0 == ample.oom_count


def test_a_model_that_answers_nothing_scores_zero(spec_for):
    spec = spec_for("chat", "model.generation={max_new_tokens: 1, forced_eos_token_id: 1}")
    found = make_trainer(spec, max_rows=3).evaluate()
    assert (found["eval_exact_match"], found["eval_chrf"]) == (0, 0)


def test_thoughts_are_not_scored():
    assert Chat.metrics["exact_match"](["<think>a</think> b", "b"], ["b\n", "<think>b</think>c"]) == 0.5


def test_every_trial_reports_the_rows_that_truncation_empties(spec_for):
    long, cut = [user("w1 " * 20), assistant("w2")], [user("w1"), assistant("w2 " * 20)]
    rows = [
        {"messages": each} for each in (long, long, cut, [user("w1"), assistant("w2")], [assistant("w3")])
    ]
    spec = spec_for("chat", "training.batch_size=1", "training.max_steps=5", train=rows, validation=rows[1:4])
    sent = run(jobs.train, spec)
    expected = (
        "data.max_length: 12 truncates 3 of 5 train rows (2 left with nothing to learn), 2 of 3 validation "
        "rows (1 left with nothing to learn). The longest row has 24 tokens. 1 of 5 train rows have nothing "
        "to learn, as no prompt comes before their answer"
    )
    assert [notices(sent)] == [expected] == built_in_components(spec, for_test=False).notices
    progress = [each.metrics for each in sent if isinstance(each, records.Progress)]
    assert all(math.isfinite(value) for each in progress for value in each.values())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_with(None, folder / "base")
    save_with(real_template("mistral"), folder / "instruct")
    (folder / "chatml.jinja").write_text(real_template("smollm2"))
    (folder / "broken.jinja").write_text("{% for %}")
    return folder


@pytest.fixture
def checked(tmp_path, models):
    def checked(model, *overrides, rows=ROWS):
        chat_spec(tmp_path, models / model, rows=rows)
        given = [*OWN_TEMPLATE, *(each.format(models=models) for each in overrides)]
        with open_config(tmp_path / "trial/sweep.yaml", given) as loaded:
            inputs = Inputs(loaded, tmp_path / "inputs")
            inputs.check()
        return inputs

    return checked


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        ("base", "metric=loss", "model.name: .*base has no chat template. Set model.chat_template to plain"),
        ("base", "model.chat_template=mine.jinja", "mine.jinja does not exist"),
        ("base", "model.chat_template={models}/base", "base has no chat template"),
        ("base", "model.chat_template={models}/chatml.jinja", "none of the tokenizer's special tokens"),
        ("base", "model.chat_template={models}/broken.jinja", "turns cannot be found .* it fails with"),
        (
            "instruct",
            "data.max_length=8",
            "data.max_length: at 8 tokens, every train row ends before its answer",
        ),
        ("instruct", "model.generation.max_length=9", "Use max_new_tokens"),
        ("instruct", "model.generation.max_new_tokens=256", "has only 256 positions"),
    ],
)
def test_what_cannot_train_is_refused_before_any_trial(checked, model, override, message):
    with pytest.raises(InputError, match=message):
        checked(model, override)


def test_a_row_that_the_template_refuses_is_named_before_any_trial(checked):
    rows = [*ROWS, {"messages": [user("Why?"), user("So?"), assistant("four")]}]
    with pytest.raises(
        InputError, match=r"row 3 of the train split: .*'Why\?' \(user, user, .* must alternate"
    ):
        checked("instruct", rows=rows)


def test_a_template_file_is_frozen_and_fingerprinted(checked, tmp_path):
    (tmp_path / "trial").mkdir()
    path, found = tmp_path / "trial/mine.jinja", []
    for header in ("A:", "B:"):
        text = "{% for m in messages %}{{ m.content + eos_token }}" + header + "{% endfor %}"
        path.write_text(text, encoding="utf-8-sig")
        inputs = checked("base", "model.chat_template=mine.jinja")
        assert str(path) in inputs.snapshot.manifest.copied
        assert inputs.example[0] == ("", f"Be brief.</s>{header}What is two and two?</s>{header}")
        found.append(inputs.fingerprints()["chat template"])
    assert found[0] != found[1]


def test_validate_shows_the_first_row_that_is_learned_and_warns_of_the_others(checked):
    rows = [{"messages": [user("four " * 300), assistant("four", thinking="so")]}, ROWS[1]]
    inputs = checked("base", "model.chat_template=plain", rows=rows)
    assert "truncates 1 of 2 train rows (1 left with nothing to learn)" in inputs.warnings[-2]
    assert "leaves out the thought of the last answer in 3 rows" in inputs.warnings[-1]
    assert labelled(inputs.example).splitlines() == [
        r"          | <s>System: Be brief.\n",
        r"          | \n",
        r"          | User: four\n",
        r"          | \n",
        r"          | Assistant:",
        r"  trained |  four</s>",
        r"          | \n",
        r"          | User: Say it again.\n",
        r"          | \n",
        r"          | Assistant:",
        r"  trained |  four</s>",
    ]
    borrowed = checked("base", "model.chat_template={models}/instruct")
    assert borrowed.example[1] == ("trained", " It is four.</s>")


def test_answers_that_are_tool_calls_get_a_warning_where_answers_are_scored(tmp_path):
    rows = [ROWS[0], {"messages": [user("Rain?"), assistant("", tool_calls=[CALL])]}]
    spec = chat_spec(tmp_path, save_with(real_template("qwen2_5"), tmp_path / "base"), rows=rows)
    assert "1 validation rows end in a tool call" in built_in_components(spec, for_test=False).notices[0]
