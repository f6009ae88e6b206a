"""CSV output, and the parsed object in every format."""

import csv
import io
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from umbel.jobs import csv_output, parquet_output
from umbel.jobs.lines import to_line


def read(name, **dialect):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def converted(tmp_path, inputs, *completions):
    line = {"row": 0, "completions": completions, "input": inputs}
    (lines := tmp_path / "lines").write_bytes(to_line(line))
    csv_output.convert(lines, file := io.BytesIO(), {"score": []}, ",")
    return list(csv.DictReader(io.StringIO(file.getvalue().decode("utf-8-sig"), newline="")))


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_the_inputs_columns_and_then_the_answer(answered, batch, name, delimiter):
    rows = [{"id": "007", "Text": 'é,\n"b";'}, {"id": "1", "more": {"a": [True]}}, 5]
    flags = ["--column=text", "--regex=[a-z]{3}", "-n2", "--seed=1"]
    first, second = (c["text"] for c in answered(rows, *flags, status=1)[0]["completions"])
    batch("in.jsonl", name, *flags, status=1)
    assert Path(name).read_bytes().startswith(b'\xef\xbb\xbf"id"')
    table = read(name, delimiter=delimiter)
    assert [list(table[0]), *(list(record.values()) for record in table[:3])] == [
        ["id", "Text", "more", "output_text", "finish_reason", "error", "row", "completion"],
        ["007", rows[0]["Text"], "", first, "stop", "", "0", "0"],
        ["007", rows[0]["Text"], "", second, "stop", "", "0", "1"],
        ["1", "", '{"a": [true]}', "", "", "The row has no 'text'.", "1", ""],
    ]
    assert table[3]["error"].startswith("Line 3 ")


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--score= a", "--score= b"], ["probability.a", "probability.b"]),
        (["--score= a", "--score=a"], ["probability. a", "probability.a"]),
        (["--score-column=c"], ["label_index", "probability.0", "probability.1"]),
    ],
)
def test_labels_share_a_record(answered, batch, flags, names):
    (line,) = answered([{"prompt": "Once", "label": "gold", "c": [" x", " y"]}], *flags)
    batch("in.jsonl", "out.csv", *flags)
    (record,) = read("out.csv")
    assert list(record) == ["prompt", "label", "c", "output_label", *names, "error", "row"]
    assert (record["label"], record["output_label"]) == ("gold", line["label"])
    assert [float(record[n]) for n in names[-2:]] == [c["probability"] for c in line["completions"]]
    batch("in.jsonl", "out.parquet", *flags)
    assert pq.read_table("out.parquet").to_pylist()[0].get("label_index") == line.get("label_index")


def test_a_formula_stays_text_wherever_it_is(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1", " \n=1", "\uff1d1", "- item"]
    for text in *formulas, "-5", "+1.5e-3", "a=1", "'a", "\nb", "\0":
        cell = "'" * (text in formulas) + text
        (record,) = converted(tmp_path, {text: text}, {"text": text, "parsed": {"k": text}})
        assert [record[name] for name in (cell, "text", "parsed.k")] == [cell] * 3


def test_a_replys_parts_get_columns_if_it_has_any(tmp_path):
    plain, call = {"text": "a", "content": "a"}, {"id": "1", "name": "f", "arguments": {}}
    assert "content" not in converted(tmp_path, {}, plain)[0]
    first, second = converted(tmp_path, {}, plain, plain | {"reasoning": "r", "tool_calls": [call]})
    assert (first["content"], first["tool_calls"], second["reasoning"]) == ("a", "", "r")
    assert json.loads(second["tool_calls"]) == [call]


def test_objects_with_too_many_fields_stay_whole(tmp_path):
    wide = {f"k{n}": n for n in range(1001)}
    (record,) = converted(tmp_path, wide, {"text": "", "parsed": wide})
    assert json.loads(record["input"]) == json.loads(record["parsed"]) == wide


def test_no_rows_give_a_header(batch):
    Path("in.txt").touch()
    batch("in.txt", "out.csv")
    assert Path("out.csv").read_text("utf-8-sig") == '"text","error","row"\n'


def with_schema(value, **options):
    return {"prompt": "a", "options": {"json_schema": {"const": value}, **options}}


def test_the_parsed_object_is_beside_its_text(answered, batch):
    value = {"name": "é", "age": 31, "tags": ["x"]}
    digits = {"json_schema": {"type": "integer", "minimum": 10**9}, "max_tokens": 2}
    rows = [with_schema(value, n=2), with_schema(value, max_tokens=3), {"prompt": "a"}]
    whole, cut, free, number = answered([*rows, {"prompt": "a", "options": digits}])
    assert whole["parsed"] == json.loads(whole["text"]) == value
    assert [each["parsed"] for each in whole["completions"]] == [value] * 2
    assert (cut["parsed"], number["parsed"], number["text"].isdigit()) == (None, None, True)
    assert "parsed" not in free.keys() | free["completions"][0].keys()

    batch("in.jsonl", "out.parquet")
    table = pq.read_table("out.parquet").to_pylist()
    assert [row["parsed"] for row in table] == [value, None, None, None]
    assert table[0]["completions"][1]["parsed"] == value
    batch("in.jsonl", "out.csv")
    cells = {name: cell for name, cell in read("out.csv")[0].items() if name.startswith("parsed")}
    assert cells == {"parsed.name": "é", "parsed.age": "31", "parsed.tags": '["x"]'}


@pytest.mark.parametrize("group_bytes", [1, 10**6])
@pytest.mark.parametrize("values", [[{"a": 1}, "b"], [{}]])
def test_parsed_values_of_no_one_type_are_json_in_parquet(batch, monkeypatch, group_bytes, values):
    monkeypatch.setattr(parquet_output, "_GROUP_BYTES", group_bytes)
    Path("in.json").write_text(json.dumps(list(map(with_schema, values))))
    batch("in.json", "out.parquet")
    assert list(map(json.loads, pq.read_table("out.parquet")["parsed"].to_pylist())) == values


def test_parquet_when_every_object_is_cut_short(batch):
    Path("in.json").write_text(json.dumps([with_schema({"a": 1}, max_tokens=1)]))
    batch("in.json", "out.parquet")
    assert pq.read_table("out.parquet")["parsed"].to_pylist() == [None]
