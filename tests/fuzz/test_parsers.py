"""Only UmbelError comes out of a parser. `python -m tests.fuzz` runs the same cases for longer."""

import csv
import json
import pickle
import shutil
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import umbel
from tests.fuzz.targets import TARGETS, survives
from tests.support import tiny
from tests.support.refusals import refusal
from umbel.errors import warn
from umbel.jobs.reading.input_file import InputFile
from umbel.jobs.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_files(name, tmp_path):
    attempt, outcomes = TARGETS[name](tmp_path), set()
    for seed in range(150):
        try:
            outcomes.add(survives(attempt, Random(seed)))
        except BaseException as error:
            error.add_note(f"Repeat it with: python -m tests.fuzz {name} 1 {seed}")
            raise
    assert outcomes == {True, False}


# A cell's own \r becomes \n, and a line's own byte-order mark is dropped.
CELLS = st.text(st.sampled_from(list('",;\t|\n `é猫\u2028')) | st.characters(categories=["L", "P"]))


@settings(derandomize=True, deadline=None, database=None)
@given(
    cells=st.lists(CELLS, min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    indent=st.sampled_from([None, 0, 2]),
)
def test_what_csv_and_json_write_is_read_back(
    tmp_path_factory, cells, delimiter, quoting, encoding, indent
):
    folder = tmp_path_factory.getbasetemp()
    rows = [{"id": f"00{number}", "prompt": cell} for number, cell in enumerate(cells)]
    with (folder / "a.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
    (folder / "a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=False), encoding)
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    (folder / "a.jsonl").write_text("\n".join(lines), encoding)
    for name in "a.csv", "a.json", "a.jsonl":
        assert list(InputFile(folder / name, Recipe({}).wanted).rows()) == list(enumerate(rows))


@pytest.fixture
def model(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"head_dim": 2**24}, "head size"),
        ("tokenizer_config.json", {"bos_token": "\ud800"}, "bos_token"),
        ("model.safetensors.index.json", {"weight_map": {"a": "b\0"}}, "a file's name"),
        ("model.safetensors.index.json", {"weight_map": {"a": "b\nc"}}, r"b\nc is missing"),
        *(
            ("adapter_config.json", {"rank_pattern": {pattern: 1}}, "regular expression")
            for pattern in ("(?i)q", "a{99999999999}", "(" * 3000 + ")" * 3000)
        ),
    ],
)
def test_damaged_configs(model, file, changes, words):
    if not (model / file).exists():
        (model / file).write_text("{}")
    if "index" in file:
        (model / "model.safetensors").unlink()
    tiny.edit_json(model / file, **changes)
    assert words in refusal(model, adapter=model if "adapter" in file else None)


def test_damaged_vocabularies(model):
    inner = json.loads((path := model / "tokenizer.json").read_bytes())["model"]
    tiny.edit_json(path, model=inner | {"continuing_subword_prefix": "##"})  # a panic in Rust
    assert "not a valid tokenizer.json" in refusal(model)
    tiny.edit_json(path, model=inner | {"vocab": inner["vocab"] | {"!": 2**22}})
    assert "gives one the id 4194304" in refusal(model)
    (model / "own.pkl").write_bytes(pickle.dumps({"vocab": {2**22: b"a"}, "merges": []}))
    assert "gives one the id" in refusal(model, tokenizer=model / "own.pkl")


def test_a_message_is_one_line():
    error = umbel.OptionError("a\r\nb\u2028\x1b[2J é\ud800")
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == r"a\r\nb\u2028\x1b[2J é\ud800"
    with pytest.warns(umbel.UmbelWarning, match=r"^a\\nb$"):
        warn("a\nb")
