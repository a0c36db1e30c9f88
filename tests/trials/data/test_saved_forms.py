import codecs
import gzip
import io
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trials.data.readers import json_file, text_file

ROWS = [("Café, 5 €", "NA"), ('Say "no"; twice', "007"), ("two\nlines", "no"), ("plain", "1")]
CSV = 'text,label\n"Café, 5 €",NA\n"Say ""no""; twice",007\n"two\nlines",no\nplain,1\n'
SEMICOLONS = 'text;label\nCafé, 5 €;NA\n"Say ""no""; twice";007\n"two\nlines";no\nplain;1\n'
TSV = 'text\tlabel\nCafé, 5 €\tNA\n"Say ""no""; twice"\t007\n"two\nlines"\tno\nplain\t1\n'
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def parquet(table):
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


FORMS = {
    "utf-8 mark": ("csv", CSV.encode("utf-8-sig")),
    "utf-16 little, marked": ("csv", codecs.BOM_UTF16_LE + CSV.encode("utf-16-le")),
    "utf-16 big, marked": ("csv", codecs.BOM_UTF16_BE + CSV.encode("utf-16-be")),
    "utf-16 little": ("csv", CSV.encode("utf-16-le")),
    "utf-16 big": ("csv", CSV.encode("utf-16-be")),
    "utf-32": ("csv", CSV.encode("utf-32")),
    "excel unicode text": ("txt", TSV.replace("\n", "\r\n").encode("utf-16")),
    "windows-1252": ("csv", CSV.encode("cp1252")),
    "separate accents": ("csv", unicodedata.normalize("NFD", CSV)),
    "crlf": ("csv", CSV.replace("\n", "\r\n")),
    "cr": ("csv", CSV.replace("\n", "\r")),
    "no final line end": ("csv", CSV.rstrip()),
    "semicolons": ("csv", SEMICOLONS),
    "tabs": ("tsv", TSV),
    "tabs named csv": ("CSV", TSV),
    "sep line": ("csv", "sep=;\n" + SEMICOLONS),
    "sep line, unusual": ("csv", "sep=~\n" + TSV.replace("\t", "~")),
    "header case and spaces": ("csv", CSV.replace("text,label", " Text ,LABEL ")),
    "title": ("csv", "Tickets, May; final\n\n" + CSV),
    "title padded to the width": ("csv", "Tickets;\n;\n" + SEMICOLONS),
    "empty rows": ("csv", CSV.replace("plain", "\n  \n,\nplain") + ",,\n\n"),
    "trailing empty columns": (
        "csv",
        'text,label,,\n"Café, 5 €",NA,,\n"Say ""no""; twice",007,,\n"two\nlines",no,,\nplain,1\n',
    ),
    "space after separators": (
        "csv",
        'label, text\nNA, "Café, 5 €"\n007, "Say ""no""; twice"\nno, "two\nlines"\n1, plain\n',
    ),
    "unnamed index column": (
        "csv",
        ',text,label\n0,"Café, 5 €",NA\n1,"Say ""no""; twice",007\n2,"two\nlines",no\n3,plain,1\n',
    ),
    "spaces round a label": ("csv", CSV.replace(",NA", ", NA ")),
    "gzip": ("csv.gz", gzip.compress(CSV.encode("utf-16"))),
    "json lines": ("jsonl", JSONL),
    "json lines, gzip": ("jsonl.gz", gzip.compress(JSONL.encode())),
    "json lines, marked, crlf, gaps": ("jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "json lines, utf-16": ("jsonl", JSONL.encode("utf-16-le")),
    "json lines named json": ("json", JSONL),
    "json lines named txt": ("txt", JSONL),
    "json number label": ("jsonl", JSONL.replace('"1"', "1")),
    "json crlf in a text": ("jsonl", JSONL.replace(r"\n", r"\r\n")),
    "json key case": ("jsonl", JSONL.replace('"text"', '"Text"', 2)),
    "json array": ("json", json.dumps(RECORDS)),
    "json array, indented": ("jsonl", json.dumps(RECORDS, indent=2)),
    "json array, trailing comma": ("json", json.dumps(RECORDS)[:-1] + ",]"),
    "parquet": ("parquet", parquet(pa.Table.from_pylist(RECORDS))),
    "parquet, bytes and categories": (
        "parquet",
        parquet(
            pa.table(
                {
                    "text": [text.encode() for text, _ in ROWS],
                    "label": pa.array([label for _, label in ROWS]).dictionary_encode(),
                }
            )
        ),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_gives_the_clean_result(data, form):
    name, content = FORMS[form]
    loaded = data.load(content, name)
    assert loaded.rows() == ROWS
    assert loaded.splits.labels == ["1", "007", "NA", "no"]
    assert loaded.splits.fingerprint == data.load(CSV).splits.fingerprint


@pytest.mark.parametrize("change", [("plain", "plane"), (",NA", ",NB"), ("plain,1", "plain,1\nplain,1")])
def test_the_fingerprint_follows_the_content(data, change):
    assert data.load(CSV.replace(*change)).splits.fingerprint != data.load(CSV).splits.fingerprint


def test_guesses_are_announced(data):
    assert "Windows-1252, which gives 'Café'" in data.load(CSV.encode("cp1252")).splits.warnings[0]
    assert "train.csv:3: this is the header" in data.load("Title\n\n" + CSV).splits.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("text", "rows_before"),
    [("é", 0), ("€5", 0), ("ÀÉÎ !!! ???", 0), ("<meta charset=windows-1252> ß", 0), ("café", 1000)],
)
def test_one_accented_text_is_enough_wherever_it_stands(data, encoding, text, rows_before):
    plain = "and so on " * 30
    content = "text\n" + f"{plain}\n" * rows_before + text
    loaded = data.load(content.encode(encoding), task="text")
    assert loaded.rows() == [(plain,)] * rows_before + [(text,)]
    assert any("Windows-1252" in each for each in loaded.splits.warnings) == (encoding == "cp1252")


@pytest.mark.parametrize("padding", ["", "x", "xx"])
def test_utf_8_is_known_wherever_the_sample_splits_a_character(data, monkeypatch, padding):
    monkeypatch.setattr(text_file, "MAX_SAMPLE_BLOCKS", 2)
    text = padding + "猫" * 10_000
    assert data.load(f"text\n{text}\n", task="text").rows() == [(text,)]


@pytest.mark.parametrize(("saved_as", "given"), [("utf-8-sig", "cp1251"), ("utf-16-be", "utf-16")])
def test_a_mark_outranks_a_given_encoding_and_a_byte_order_is_found(data, saved_as, given):
    assert data.load(CSV.encode(saved_as), encoding=given).rows() == ROWS


def test_a_given_encoding_and_delimiter_are_used(data):
    content = "text:label\n猫:好\n犬:悪\n".encode("shift_jis")
    assert data.load(content, encoding="shift_jis", delimiter=":").rows() == [("猫", "好"), ("犬", "悪")]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("csv", "text,label\n{},a\nx,b\n"),
        ("json", '[{{"text":"{}","label":"a"}},{{"text":"x","label":"b"}}]'),
    ],
)
def test_a_very_long_text_is_whole(data, name, layout):
    text = "long " * 400_000
    assert data.load(layout.format(text), name).rows() == [(text, "a"), ("x", "b")]


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_json_may_be_split_anywhere_by_a_chunk(data, monkeypatch, chunk):
    monkeypatch.setattr(json_file, "CHUNK_CHARACTERS", chunk)
    rows = [{"text": "😀" * size, "label": size % 2 == 0, "more": [None, -1.5e-7]} for size in range(1, 9)]
    loaded = data.load(json.dumps(rows, indent=1), "json")
    assert loaded.rows() == [(row["text"], json.dumps(row["label"])) for row in rows]


def test_a_tsv_without_quoting_keeps_its_quotes_and_rows(data):
    loaded = data.load('text\tlabel\n"Well\ta\nplain\tb\nhe said"\ta\n', "tsv")
    assert loaded.rows() == [('"Well', "a"), ("plain", "b"), ('he said"', "a")]
    assert "train.tsv:2: the quotes here" in loaded.splits.warnings[0]


def test_a_file_of_one_column_and_spaces_round_texts(data):
    assert data.load('text\n  indented\n"a, b"\ntext\n', task="text").rows() == [
        ("  indented",),
        ("a, b",),
        ("text",),
    ]


def test_stray_quotes_in_a_tsv_swallow_no_row_where_the_last_column_is_empty(data):
    content = 'text\tlabel\tnote\n"great film\ta\t\nx\tb\tseen\ny\ta\t\na screen of 5"\tb\t\n'
    assert data.load(content, "tsv").rows() == [
        ('"great film', "a"),
        ("x", "b"),
        ("y", "a"),
        ('a screen of 5"', "b"),
    ]


def test_a_later_file_is_read_with_the_training_files_decimal_comma(data):
    files = {"train": "text\tlabel\na\t1.250\nb\t0,5\n", "validation": "text\tlabel\nc\t1.250\n"}
    assert data.load_files("number", "tsv", **files).rows("validation") == [("c", 1250)]
