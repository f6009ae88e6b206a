"""Quotes that were meant as text never join rows in silence."""

import csv
import json
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from umbel.jobs.reading.input_file import InputFile
from umbel.jobs.recipe import Recipe

PROMPTS = ['"Hello', "Two", "Three", 'A screen of 27"', "Five"]
COLUMNS = ["prompt", "id prompt", "prompt id", "id prompt note"]
HONEST = [
    "Dear Sir\nThanks, and goodbye",
    "One, two\nThree, four\nFive, six",
    "Two\n\nparagraphs",
    "def f():\n\treturn 1",
    'She said "no"',
    "1,000",
    "Ends with a break\n",
]


@pytest.fixture
def read(tmp_path):
    """The prompts, and the warnings."""

    def run(text, **settings):
        (path := tmp_path / "a.csv").write_text(text)
        with warnings.catch_warnings(record=True, action="always") as heard:
            source = InputFile(path, Recipe({}).wanted, **settings)
            prompts = [row["prompt"] for _, row in source.rows()]
        return prompts, [str(warning.message) for warning in heard]

    return run


def rows_of(prompts, columns):
    names = columns.split()
    return [
        names,
        *([p if n == "prompt" else str(i) for n in names] for i, p in enumerate(prompts)),
    ]


def unquoted(prompts, columns="id prompt", mark="\t"):
    return "".join(mark.join(row) + "\n" for row in rows_of(prompts, columns))


@pytest.mark.parametrize("mark", ["\t", ",", ";", "|", ", "])
@pytest.mark.parametrize("columns", COLUMNS)
def test_joined_rows_are_named_and_can_be_kept_apart(read, columns, mark):
    text = unquoted(PROMPTS, columns, mark)
    prompts, [warning] = read(text)
    assert len(prompts) == 2
    assert ": lines 2 to 5. " in warning
    assert "--no-quoting" in warning
    assert read(text, quoting=False) == (PROMPTS, [])


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('prompt\tsize\n"Big\t1\nb\t2\nc\t3\nd\t27"\n', "lines 2 to 5"),
        ('prompt\tsize\na\t1\n"Big\t27"\n', "line 3"),
        ('\nid\tprompt\tnote\n1\t"a\n\n2\tb\tc\n3\t27"\n', "lines 3 to 6"),
        ('id,prompt\n1,"a\nb ""c"""\n2,"d, e\n3,27"\n', "lines 4 to 5"),
        ('prompt\n"""a"""\nb "c"\n"d\n27"\n', "lines 4 to 5"),
    ],
)
def test_other_ways_to_be_joined(read, text, place):
    _, [warning] = read(text)
    assert f": {place}. " in warning


def test_many_places_make_one_short_warning(read):
    _, [warning] = read(unquoted(PROMPTS * 2000))
    assert "lines 2 to 5, lines 7 to 10, lines 12 to 15 and 1,997 more places." in warning


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("mark", "\t,;|")
@pytest.mark.parametrize("columns", COLUMNS)
def test_cells_that_a_program_quoted_give_no_warning(read, tmp_path, columns, mark, quoting):
    with (path := tmp_path / "written").open("w", newline="") as file:
        csv.writer(file, delimiter=mark, quoting=quoting).writerows(rows_of(HONEST, columns))
    assert read(path.read_text()) == (HONEST, [])


def test_among_many_honest_cells_one_may_look_like_rows(read):
    text = "id,prompt\n" + '1,"Dear Sir\nThanks"\n' * 20 + '2,"It costs\n1,000"\n'
    assert read(text)[1] == []
    _, [warning] = read(text + '3,A screen of 27"\n')  # no program that quotes wrote this
    assert ": lines 42 to 43. " in warning


@pytest.mark.parametrize(("first", "second"), [([], ["--no-quoting"]), (["--no-quoting"], [])])
def test_the_flag_is_part_of_the_job(batch, first, second):
    Path("in.tsv").write_text(unquoted(PROMPTS))
    job = "in.tsv", "out", "--max-tokens", "1"
    assert batch(*job, *first).count("lines 2 to 5") == (0 if first else 1)
    whole = Path("out").read_bytes()
    prompts = [json.loads(line)["input"]["prompt"] for line in whole.splitlines()]
    assert (prompts == PROMPTS) == bool(first)
    recorded = json.loads(Path("out.job").read_text())["settings"]["format"]
    assert (recorded == "csv") != bool(first)  # as older records have it
    Path("out").write_bytes(whole[:-9])
    assert "csv with --no-quoting" in batch(*job, *second, status=2)
    assert "Resuming" in batch(*job, *first)
    assert Path("out").read_bytes() == whole


@pytest.mark.parametrize("name", ["in.txt", "in.jsonl", "in.parquet"])
def test_other_formats_refuse_the_flag(batch, name):
    Path(name).write_text('"a"\n')
    if name == "in.parquet":
        pq.write_table(pa.table({"prompt": ["a"]}), name)
    assert "--no-quoting is for CSV and TSV" in batch(name, "out", "--no-quoting", status=2)
