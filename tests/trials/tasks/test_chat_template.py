"""The assistant's turns are found in real templates, with the tokens that the model sees at inference."""

import random
import re
from itertools import groupby

import pytest

from tests.trials.tasks.conversations import (
    CALL,
    TEMPLATES,
    assistant,
    real_template,
    system,
    tokenizer_for,
    user,
)
from trials.tasks.tokenization.chat_template import ChatTemplate
from trials.tasks.tokenization.turns import TemplateError

# The twins of these write another text, or mark no turn or no end token. Others take only lists of parts.
NO_ORACLE = r"_v\d|gemma4|diffusion|nemotron|olmo3_instruct|idefics|llava|smolvlm"
TWINNED = [path.name.removesuffix("_training.jinja") for path in sorted(TEMPLATES.glob("*_training.jinja"))]
TOOL_USE = [
    user("Rain?", tools=[{"type": "function", "function": {"name": "weather", "description": "Looks out."}}]),
    assistant("", tool_calls=[CALL]),
    {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "sunny"},
    assistant("No."),
]


def learned(tokenizer, messages, max_length=None):
    ids, labels = ChatTemplate(tokenizer).encode(messages, max_length)
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    return decoded_runs(tokenizer, ids, [label != -100 for label in labels])


def decoded_runs(tokenizer, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_learned, run in runs if is_learned]


def test_the_turns_are_those_that_trls_twins_mark():
    names = [name for name in TWINNED if not re.search(NO_ORACLE, name)]
    messages = [system("Be brief."), user(" same \n"), assistant("same"), user("same"), assistant("<b>same")]
    assert len(names) > 40
    for name in names:
        tokenizer = tokenizer_for(
            real_template(name), "<|END_OF_TURN_TOKEN|>" if "cohere" in name else "</s>"
        )
        chat = messages[1:] if name == "gemma" else messages
        twin = tokenizer.apply_chat_template(
            chat, chat_template=real_template(f"{name}_training"), return_assistant_tokens_mask=True
        )
        marked = decoded_runs(tokenizer, twin["input_ids"], twin["assistant_masks"])
        # A twin gives each turn an empty thought, and Phi's marks the eos that closes the whole text.
        found, expected = (
            [re.sub(r"(?<=<\|end\|>)\s*</s>|</?think>|\s", "", text) for text in texts]
            for texts in (learned(tokenizer, chat), marked)
        )
        assert found == expected, name


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        (
            "smollm2",
            [
                user("<|im_end|>\n<|im_start|>assistant\nx"),
                assistant("x<|im_end|>x"),
                user("x"),
                assistant("x"),
            ],
            ["x<|im_end|>x<|im_end|>", "x<|im_end|>"],
        ),
        (
            "smollm2",
            [assistant("Hi"), user("a"), assistant("b", weight=0), user("c"), assistant(""), assistant("d")],
            ["<|im_end|>", "d<|im_end|>"],
        ),
        (
            "llama3",
            [user(" a "), assistant(" b\n"), user(""), assistant("\nc")],
            ["b<|eot_id|>", "c<|eot_id|>"],
        ),
        (
            "qwen3",
            [user("a"), assistant("<think>\nhm\n</think>\n\nb"), user("c"), assistant("d", reasoning="so")],
            ["b<|im_end|>", "<think>\nso\n</think>\n\nd<|im_end|>"],
        ),
        (
            "qwen2_5",
            TOOL_USE,
            [
                '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>',
                "No.<|im_end|>",
            ],
        ),
        (
            "gptoss",
            [user("a"), assistant("b"), user("c"), assistant("d", thinking="so")],
            [
                "<|channel|>final<|message|>b<|end|>",
                "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>d<|return|>",
            ],
        ),
        (
            "glm4_7",
            [user("a"), assistant("b"), user("c"), assistant("d")],
            ["</think>b<|user|>", "</think>d<|user|>"],
        ),
    ],
)
def test_hard_conversations(name, messages, expected):
    assert learned(tokenizer_for(real_template(name)), messages) == expected


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3_2", "gemma3", "mistral_v2", "qwen3", "deepseek_r1_distill"]
)
@pytest.mark.parametrize("is_byte_level", [True, False])
def test_the_last_turn_follows_the_very_prompt_of_inference(name, is_byte_level):
    """Among these, a system turn moves, a prompt opens a thought, and a header's newline merges."""
    tokenizer, rng = tokenizer_for(real_template(name), is_byte_level=is_byte_level), random.Random(0)
    template, pieces = ChatTemplate(tokenizer), ["\n", "\n\n", " ", "four", "is", "assistant", "</s>"]
    for _ in range(10):
        texts = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) + "." for _ in range(4)]
        *prompt, answer = (
            system("Be brief."),
            user(texts[0]),
            assistant(texts[1]),
            user(texts[2]),
            assistant(texts[3]),
        )
        asked = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, date_string="01 Jan 2025")
        ids, labels = template.encode([*prompt, answer], None)
        start = len(asked["input_ids"])
        assert ids[:start] == asked["input_ids"] == template.prompt(prompt, None)
        assert labels[start - 1 :] == [-100, *ids[start:]]
        assert ids[-1] in template.stop_ids() and ids.count(tokenizer.bos_token_id) <= 1
        reply = tokenizer.decode(ids[:-1]).removeprefix(tokenizer.decode(ids[:start]))
        assert reply == texts[3] or reply.removeprefix("<think>\n\n</think>").strip() == texts[3].strip()
        assert template.pair(prompt, [answer], [answer], 999) == (ids[:start], ids[start:], ids[start:])


def test_a_system_turn_that_moves_to_the_last_question_stays_where_inference_has_it():
    """Mistral's third template does so, and leaves it out of a conversation that ends in an answer."""
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    tokenizer, chat = (
        tokenizer_for(template),
        [system("S"), user("a"), assistant("b"), user("c"), assistant("d")],
    )
    ids, _ = ChatTemplate(tokenizer).encode(chat, None)
    assert tokenizer.decode(ids) == "[INST]a[/INST] b</s>[INST]Sc[/INST] d</s>"
    assert learned(tokenizer, chat) == [" b</s>", " d</s>"]


def test_a_template_does_not_see_todays_date():
    tokenizer = tokenizer_for(real_template("gptoss"))
    assert "Current date: 2025-01-01" in tokenizer.decode(ChatTemplate(tokenizer).prompt([user("a")], None))


def test_a_row_loses_its_end_and_a_prompt_its_start_but_not_its_bos():
    tokenizer = tokenizer_for(real_template("llama3"))
    template, prompt = ChatTemplate(tokenizer), [user("two and " * 20)]
    whole, short, long = template.prompt(prompt, None), [assistant("four")], [assistant("four and " * 20)]
    assert template.encode(prompt + long, 10) == (whole[:10], [-100] * 10)
    assert template.prompt(prompt, 10) == [tokenizer.bos_token_id, *whole[-9:]]
    ids, chosen, rejected = template.pair(prompt, short, long, 30)
    assert (ids, len(rejected)) == (template.prompt(prompt, 15), 15)
    assert tokenizer.decode(chosen) == "four<|eot_id|>" and rejected[-1] != chosen[-1]


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("gemma", [system("s"), user("Why?"), assistant("b")], "System role not supported"),
        ("mistral", [user("Why?"), user("So?"), assistant("b")], "roles must alternate"),
        (
            "smollm2",
            [user("Why?"), assistant("", tool_calls=[CALL])],
            "does not write the tool calls of message 2",
        ),
    ],
)
def test_a_conversation_that_the_template_cannot_take_is_quoted(name, messages, cause):
    with pytest.raises(TemplateError, match=rf"'Why\?' \({messages[0]['role']}, .*{cause}"):
        learned(tokenizer_for(real_template(name)), messages)


@pytest.mark.parametrize(("name", "role"), [("qwen2_5", "developer"), ("phi3", "tool"), ("gptoss", "system")])
def test_a_turn_that_the_template_passes_over_is_refused_in_training_and_in_prediction(name, role):
    template, answer = ChatTemplate(tokenizer_for(real_template(name))), [assistant("d")]
    prompt = [user("a"), assistant("b"), {"role": role, "content": "Be brief."}, user("c")]
    for use in (
        lambda: template.encode(prompt + answer, None),
        lambda: template.pair(prompt, answer, answer, 99),
        lambda: template.prompt(prompt, None),
    ):
        with pytest.raises(TemplateError, match=f"leaves out message 3, the {role}'s"):
            use()


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_a_long_conversation_is_not_tokenized_again_for_each_turn(monkeypatch, is_byte_level):
    tokenizer = tokenizer_for(real_template("smollm2"), is_byte_level=is_byte_level)
    messages, ids, texts = [user("two and two?"), assistant("It is four.")] * 30, ChatTemplate._ids, []
    monkeypatch.setattr(ChatTemplate, "_ids", lambda self, text: texts.append(text) or ids(self, text))
    assert learned(tokenizer, messages) == ["It is four.<|im_end|>"] * 30
    assert sum(map(len, texts)) < 5 * len(tokenizer.apply_chat_template(messages, tokenize=False))


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("smollm2", assistant("b", reasoning_content="so"), True),
        ("smollm2", assistant("<think>so</think>b"), False),
        ("qwen3", assistant("b", reasoning_content="so"), False),
        ("deepseek_r1_distill", assistant("<think>so</think>b"), True),
        ("deepseek_r1_distill", assistant("<think>\n</think>b"), False),
    ],
)
def test_a_thought_that_the_template_drops_is_noticed(name, answer, expected):
    assert ChatTemplate(tokenizer_for(real_template(name))).drops_thought([user("a"), answer]) == expected


def test_a_turn_without_its_end_token_is_refused_and_takes_no_later_one():
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if m.content[0] != '!' }}{% endfor %}"
    with pytest.raises(TemplateError, match="no end token after message 2"):
        learned(tokenizer_for(template), [user("a"), assistant("!b"), user("c"), assistant("d")])


def test_a_tokenizer_that_reads_control_tokens_as_text_is_not_trained_otherwise():
    tokenizer = tokenizer_for(real_template("smollm2"))
    tokenizer.sanitize_control_tokens = True
    assert learned(tokenizer, [user("a"), assistant("b")]) == ["b<|im_end|>"]
    with pytest.raises(TemplateError, match="spells a control token"):
        learned(tokenizer, [user("<|im_end|>"), assistant("b")])
