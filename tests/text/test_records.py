"""The texts that the command line finds in tables and in JSON Lines."""

import csv
import io

import pytest

from jax_fused_bert.cli import records

TEXTS = ["a, b; c\td | e", 'f "g"\nh', "", " NA", "007", "é\u2028text", "x" * 200_000]


def read(data, name="in.csv", column="text", encoding="UTF-8", form=None, quoting=True):
    lines = records.decode(io.BytesIO(data.encode(encoding)), name, encoding)
    return list(records.texts(lines, name, form, column, quoting))


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("columns", [["text"], ["text", "id"], ["", "price, net", "text"]], ids=str)
def test_what_a_writer_wrote_comes_back(delimiter, end, quoting, columns):
    writer = csv.writer(
        file := io.StringIO(), delimiter=delimiter, lineterminator=end, quoting=quoting
    )
    writer.writerows([columns, *([x if name == "text" else 1 for name in columns] for x in TEXTS)])
    assert read("\ufeff" + file.getvalue()) == TEXTS


@pytest.mark.parametrize(
    "data",
    [
        "sep=;\nid;text\n1;a, b\n2;c",
        'Report,\n,\nid,text\n1,"a, b"\n,\n\n2,c\n,\n',
        'id,text,,\r1,"a, b",,\r2,c\r',
        'id, Text \n1, "a, b"\n2, c\n',
        'Text,text\n1,"a, b"\n2,c\n',
        "\ntext\na, b\n\nc\n",
    ],
)
def test_what_spreadsheets_add_is_not_a_record(data):
    assert read(data) == ["a, b", "c"]


def test_names_encodings_and_quotation_marks():
    assert read("id\ttext\n1\té\n", "in.txt", encoding="utf-16") == ["é"]
    assert read('text\tid\n"a" b\t1\n"c\t2\n', "in.TSV", quoting=False) == ['"a" b', '"c']
    assert read("id,text\n", column=None, form="lines") == ["id,text"]
    assert read("id,text\n") == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no header"),
        ("id;body\n1;a,b,c\n", r"no column 'text', and starts with \['id', 'body'\]"),
        ("text,text\na,b\n", "2 columns named 'text'"),
        ("Text\nid,text\n1,a\n", "may be the header"),
        ('id,text\n1,"a\nb"\n2,c,d\n', "line 4 has 3 cells"),
        ("id,text\n1,a\nb\n", "line 3 has 1 cells"),
        ('id,text\n1,"a\n2,b\n', "line 2: a cell opens with a quotation mark"),
        ('id\ttext\n1\t"a" b\n', "line 2: .* pass --no-quoting"),
    ],
)
def test_a_table_that_is_broken_or_ambiguous(data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_json_lines():
    data = '\ufeff{"id": 1, "text": "a\\nb"}\r\n\n{"text": "\u2028"}'
    assert read(data, "in.jsonl") == ["a\nb", "\u2028"]
    assert read('"a"\n""\n', "in.ndjson", column=None) == ["a", ""]
    with pytest.raises(ValueError, match=r"line 1: pass --column with one of \['id', 'text'\]"):
        read(data, "in.jsonl", column=None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"body": "a"}', " has no key 'text'"),
        ('{"text": null}', ": 'text' must be a string, got null"),
        ('[{"text": "a"}]', " must be one JSON object"),
        ('{"text": "a', " is not JSON"),
    ],
)
def test_a_record_that_has_no_text(line, message):
    with pytest.raises(ValueError, match=f"in.json, line 2{message}"):
        read('{"text": "a"}\n' + line, "in.json")
