"""A row's prompt, system message and labels, from its fields."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pytest

import umbel
from tests.jobs.test_reading import ENCODINGS
from umbel.jobs import predictor
from umbel.jobs.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("always::umbel.UmbelWarning")

ROW = {
    "doc": {"Title": "T", "tags": ["a", {"b": 0}]},
    "cell": '{"x": ["y"]}',
    "a.b": {"c": "dotted"},
    "a": {"b": "hidden"},
}


def prompt_of(row, **recipe):
    return Recipe({}, **recipe).request(row).prompts[0]


def test_nested_fields():
    template = "{doc.title} {doc.tags[0]} {doc.tags.1.b} {doc[tags][1]} {cell.x[0]} {a.b.c} {a.b}"
    assert prompt_of(ROW, template=template) == 'T a 0 {"b": 0} y dotted {"c": "dotted"}'
    assert prompt_of(ROW, column="doc.title") == "T"


@pytest.mark.parametrize("name", ["doc.no", "doc.tags[2]", "doc.tags.-1", "doc.__class__", "doc."])
def test_a_nested_field_that_is_not_there(name):
    with pytest.raises(umbel.OptionError, match="The row has no"):
        prompt_of(ROW, template=f"{{{name}}}")


def test_a_nested_name_that_no_row_has_is_refused_before_the_model_loads(batch):
    Path("in.jsonl").write_text(json.dumps(ROW))
    with Path("in.csv").open("w") as file:
        csv.writer(file).writerows([["doc"], [json.dumps(ROW["doc"])]])
    for name in "in.jsonl", "in.csv":
        said = batch(name, "out", "--template", "{doc.titel}", status=2, model="./missing")
        assert f"No row of {name} has 'doc.titel'" in said
        assert "T∎" in batch(name, "--template", "{doc.title}", "--dry-run")


@pytest.mark.usefixtures("recwarn")  # of a guessed encoding
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_template_from_a_file(tmp_path, encoding):
    (path := tmp_path / "t.txt").write_bytes(
        "Café {{“{doc.title}”}}\r\n\r\nA: \r\n".encode(encoding)
    )
    assert prompt_of(ROW, template=path) == prompt_of(ROW, template=str(path))
    assert prompt_of(ROW, template=path) == "Café {“T”}\n\nA: "


def test_a_blank_line_at_a_files_end_is_kept_with_a_warning(tmp_path):
    (path := tmp_path / "t.txt").write_text("{doc.title}\n \n")
    with pytest.warns(umbel.UmbelWarning, match="ends in a blank line"):
        assert prompt_of(ROW, template=path) == "T\n "


def test_a_template_file_counts_by_its_contents(batch):
    Path("in.txt").write_text("a\nb\n")
    batch("in.txt", "out", "--max-tokens=1", "--template", "Say {it}", "--limit=1")
    for text, words, status in (
        ("Say {it}!", "different template", 2),
        ('{it} as {"a": 1}', """t.txt has a ':' or '!' after '{"a"'""", 2),
        ("Say {it}\n", "Resuming after 1", 0),
    ):
        Path("t.txt").write_text(text)
        assert words in batch("in.txt", "out", "--max-tokens=1", "--template=t.txt", status=status)
    assert "No such file" in batch("in.txt", "out", "--template=typo.txt", status=2)


def test_a_system_message_is_filled_only_as_a_template(batch, shared_model):
    Path("in.csv").write_text("prompt,stars\nHi,{4}\n")
    for flag, system in ("--system", "You gave {stars}"), ("--system-template", "You gave {4}"):
        said = batch("in.csv", flag[2:], "--chat", flag, "You gave {stars}", "--max-tokens=1")
        assert ("with {stars} in it" in said) == (flag == "--system")
        chat = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
        assert json.loads(Path(flag[2:]).read_text())["prompt_tokens"] == shared_model.encode(chat)
    assert "warning" not in batch("in.csv", "--chat", "--system", 'Say {"a": 1}', "--dry-run")


def test_empty_cells_are_counted(batch):
    Path("in.csv").write_text("id,title,text\n0,a,b\n1,a, \n2,,\n3,a,b\n")
    said = batch("in.csv", "out", "--template", "{title}: {text}", "--max-tokens=1")
    assert said.count("is empty") == 1
    assert "In 2 rows, a field of the template is empty" in said
    assert "row 1, with '{text}'" in said
    assert "warning" not in batch("in.csv", "--template", "{id}", "--dry-run")


@pytest.mark.parametrize(
    ("columns", "fields"),
    [
        (["choices"], lambda labels: {"choices": labels}),
        (["options"], lambda labels: {"options": json.dumps(labels)}),
        (["choices.text"], lambda labels: {"choices": {"text": labels}}),
        (["A", "B", "C"], lambda labels: dict(zip("ABC", [*labels, ""], strict=False))),
        (["options.A", "options.B", "options.C"], lambda ls: {"options": dict(zip("ABC", ls))}),  # noqa: B905
    ],
)
def test_labels_for_each_row(answered, shared_model, columns, fields):
    cases = [["there was a long", "a"], ["[1]", 7, "[1]"]]
    rows = [{"q": "Once", **fields(labels)} for labels in cases]
    flags = [f"--score-column={name}" for name in columns]
    for record, given in zip(answered(rows, "--template", "{q} ", *flags), cases, strict=True):
        labels = list(map(str, given))
        scores = [each.score for each in shared_model.score("Once ", labels).completions]
        assert [c["score"] for c in record["completions"]] == scores
        assert record["label_index"] == scores.index(max(scores))
        assert record["label"] == labels[record["label_index"]]


def test_bad_labels_fail_their_row(answered):
    bad = [
        (None, "no labels"),
        ([], "no labels"),
        (["a", "", "b"], "'c[1]' is empty"),
        ("['a' 'b']", "not valid JSON"),
        ('["\\ud800"]', "not valid text"),
        ({"a": 1}, "should be a list"),
    ]
    rows = [{"prompt": "a", "c": labels} for labels in (*(value for value, _ in bad), ["b"])]
    *failed, good = answered(rows, "--score-column=c", "--chat", status=1)
    assert all(words in record["error"] for record, (_, words) in zip(failed, bad, strict=True))
    assert good["label"] == "b"


def test_labels_that_would_join_the_prompt_are_counted(batch):
    Path("in.csv").write_text(
        "prompt,a,b\nIs it:,yes,no\nIs it: ,yes,no\nIs it:, yes, no\nA , b,c\n"
    )
    flags = "in.csv", "--score-column=a", "--score-column=b", "--dry-run"
    assert "In 2 rows, a label follows the prompt" in (said := batch(*flags))
    assert "'Is it:yes'" in said
    assert said.count('Is it:∎\nLabels: " yes", " no"') == 2
    assert "warning" not in batch(*flags, "--chat")


def test_the_predictor_takes_the_same(llama_folder, answered, monkeypatch):
    monkeypatch.setattr(predictor, "_assigned_cpus", lambda: 1)  # so that Ray is not imported
    rows = [{"q": {"text": text}, "who": "owl", "c": ["a", "b c"]} for text in ("Once", "")]
    Path("t").write_text("Q: {q.text}")
    flags = "--template=t", "--chat", "--system-template={who}", "--score-column=c"
    settings = {"template": Path("t"), "chat": True, "system_template": "{who}"}
    with pytest.warns(umbel.UmbelWarning, match="In 1 row, a field"):
        table = predictor.Predictor(llama_folder, **settings, score_column="c")(
            pa.Table.from_pylist(rows)
        )
    names = "prompt_tokens", "label", "label_index"
    assert table.select(names).to_pylist() == [
        {name: record[name] for name in names} for record in answered(rows, *flags)
    ]
    constant = predictor.Predictor(llama_folder, json_schema={"const": {"a": 1}})
    assert constant(pa.table({"prompt": ["a"]}))["parsed"].to_pylist() == [{"a": 1}]
