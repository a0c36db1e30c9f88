import csv
import io
import json

import pytest

SENTENCES = [
    (["Ada", "Vale", "said", '"', ","], ["B-PER", "I-PER", "O", "O", "O"]),
    (["#", "1", "in", "Köln"], ["O", "O", "O", "B-LOC"]),
    (["#win", "[", "tokens"], ["O", "O", "O"]),
]


def conll(line, before="", between="\n"):
    """`line` is the format of a word's line, and `before` stands above each sentence."""
    return between.join(
        before
        + "".join(line.format(*pair, number=at) + "\n" for at, pair in enumerate(zip(*each, strict=True), 1))
        for each in SENTENCES
    )


def written(delimiter, header=("tokens", "tags"), with_ids=False, **options):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, **options)
    writer.writerow(header)
    for number, sentence in enumerate(SENTENCES):
        for at, pair in enumerate(zip(*sentence, strict=True)):
            writer.writerow([f"Sentence: {number}" if at == 0 else "", *pair] if with_ids else pair)
        writer.writerows([] if with_ids else [["", ""]])
    return buffer.getvalue()


TABS = conll("{}\t{}")
FORMS = {
    "header": ("tsv", "tokens\ttags\n" + TABS),
    "header, other order": ("txt", "Tags Tokens\n\n" + conll("{1} {0}")),
    "no header": ("tsv", TABS),
    "spaces": ("txt", conll("{}  {}")),
    "tabs on empty lines": ("conll", conll("{}\t{}", between="\t\n\n")),
    "crlf and a mark": ("conll", TABS.replace("\n", "\r\n").encode("utf-8-sig")),
    "documents": ("train", conll("{} {}", before="-DOCSTART- -X- O O\n\n")),
    "comments": ("iob", conll("{}\t{}", before="# sent_id = 1\n# text = a b\n#\n")),
    "comments as wide as words": ("conll", conll("{} _ _ {}", before="# id 7\tdomain=en\n")),
    "numbered": ("tsv", conll("{number}\t{}\t{}", before="#\tsource\t[2009]\n")),
    "tags first": ("bio", conll("{1}\t{0}")),
    "csv": ("csv", written(",")),
    "csv, semicolons": ("csv", "sep=;\n" + written(";")),
    "quoted tsv": ("tsv", written("\t")),
    "all quoted": ("tsv", written("\t", quoting=csv.QUOTE_ALL)),
    "sentence column": ("csv", written(",", ("Sentence #", "tokens", "tags"), with_ids=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_words_are_read_as_sentences(data, form):
    name, content = FORMS[form]
    loaded = data.load(content, name, "tags")
    assert (loaded.rows(), loaded.warnings()) == (SENTENCES, [])
    rows = json.dumps([{"tokens": words, "tags": tags} for words, tags in SENTENCES])
    assert loaded.splits.fingerprint == data.load(rows, "json", "tags").splits.fingerprint


def test_a_choice_of_tag_columns_is_announced(data):
    content = conll("{} X{number} B-NP {}", before="-DOCSTART- -X- -X- O\n\n")
    loaded = data.load(content, "txt", "tags")
    assert loaded.rows() == SENTENCES
    assert (
        "train.txt:3: of 4 columns, the words are read from column 1 and the tags from column 4"
        in loaded.warning()
    )
    chosen = data.load(content, "txt", "tags", columns={"tags": "2"})
    assert (chosen.rows()[2], chosen.warnings()) == ((SENTENCES[2][0], ["X1", "X2", "X3"]), [])


def test_conll_u_gives_its_words_and_parts_of_speech(data):
    lines = [
        "1-2\tzum\t_\t_",
        "1\tzu\tzu\tADP",
        "2\tdem\tder\tDET",
        "2.1\tist\tsein\tAUX",
        "3\t10 000\t_\tNUM",
    ]
    content = "# text = zum 10 000\n" + "".join(line + "\t_" * 6 + "\n" for line in lines)
    assert data.load(content, "conllu", "tags").rows() == [(["zu", "dem", "10 000"], ["ADP", "DET", "NUM"])]


def test_numbers_in_a_line_are_no_header_for_columns_given_by_number(data):
    content = "1\tzu\t3\tADP\n2\tdem\t4\tDET\n3\tHaus\t0\tNOUN\n\n1\tJa\t0\tINTJ\n"
    loaded = data.load(content, "txt", "tags", columns={"tokens": "2", "tags": "4"})
    assert loaded.rows() == [(["zu", "dem", "Haus"], ["ADP", "DET", "NOUN"]), (["Ja"], ["INTJ"])]


def test_a_file_of_one_sentence(data):
    assert data.load("tokens\ttags\nAda\tB-PER\nleft\tO\n", "tsv", "tags").rows() == [
        (["Ada", "left"], ["B-PER", "O"])
    ]


def test_sentences_with_empty_lines_between_them_stay_rows(data):
    content = "tokens\ttags\n" + "Ada left\tB-PER O\n\nHi\tO\n\n" * 3
    assert (
        data.load(content, "tsv", "tags").rows() == [(["Ada", "left"], ["B-PER", "O"]), (["Hi"], ["O"])] * 3
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("conll", TABS + "stray\n", "conll:15: a word's line has 2 fields, and this one has 1"),
        ("conll", conll("{} {}") + "New York B-LOC\n", "conll:15: a word's line has 2 fields"),
        ("tsv", f"tokens\ttags\n{TABS}\n" * 2, "tsv:17: this line repeats the header"),
        ("tsv", "tokens\ttags\n" + conll("\t{1}"), "column 'tokens' is empty in every row"),
        ("tsv", "word\tner\n" + TABS, "tsv:1: no column named 'tokens'"),
        ("tsv", "tokens\ttags\n" + "Ada\tB-PER\nleft\tO\n" * 60, "nothing tells the sentences apart"),
        (
            "jsonl",
            '{"tokens": "a", "tags": "O"}\n{"tokens": "b", "tags": "B"}\n' * 5,
            "every row has a single word",
        ),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_as_sentences_is_named(data, name, content, message):
    assert message in str(data.refusal(content, name, "tags"))
