"""Files, as people save them, give the clean file's rows or a message that names the cause."""

import datetime
import decimal
import gzip
import io
import json
import math
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import umbel
from umbel.cli.prompt_input import read_prompt
from umbel.jobs.reading import json_rows
from umbel.jobs.reading.input_file import InputFile
from umbel.jobs.reading.rows import Unreadable, field
from umbel.jobs.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore::umbel.UmbelWarning")

ROWS = [
    {"id": "007", "prompt": "Café, “au lait”; 5 €"},
    {"id": "1e3", "prompt": 'Two\n\nlines, "quoted"'},
    {"id": "NA", "prompt": "null"},
]
CSV = 'id,prompt\n007,"Café, “au lait”; 5 €"\n1e3,"Two\n\nlines, ""quoted"""\nNA,null\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(mark):
    text = CSV
    for first in "id", "007", "1e3", "NA":
        text = text.replace(f"{first},", first + mark)
    return text


FILES = {
    "clean.csv": CSV,
    "no last break.csv": CSV[:-1],
    "semicolons.csv": delimited(";"),
    "pipes.csv": delimited("|"),
    "tabs.tsv": delimited("\t"),
    "tabs.csv": delimited("\t"),
    "spaces.csv": delimited(", "),
    "sep.CSV": "sep=;\n" + delimited(";"),
    "title.csv": 'Prompts, for "March\n,,\n# a note\n' + CSV,
    "title and semicolons.csv": "Prompts, all of them;\n\n" + delimited(";"),
    "empty rows.csv": "\n" + CSV.replace("NA", "\n,\n  \nNA") + ",\n\n",
    "spare columns.csv": CSV.replace("prompt", "prompt,,").replace("null", "null,,"),
    "joined.csv": CSV.replace("NA", "\ufeffid,prompt\nNA"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.jsonl": f"```jsonl\n{JSONL}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=1)}\n```",
    "clean.jsonl": JSONL,
    "empty rows.ndjson": "\n" + JSONL.replace("}\n", "}\n \n"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "joined.json": f"{json.dumps(ROWS[:1], indent=1)}\n\ufeff{json.dumps(ROWS[1:])}\x1a",
    "array.jsonl": json.dumps(ROWS),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.fixture
def read(tmp_path):
    def rows(name, data, format=None, encoding=None, **recipe):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        source = InputFile(tmp_path / name, Recipe({}, **recipe).wanted, format, encoding)
        numbered = list(source.rows())
        assert [number for number, _ in numbered] == list(range(source.count))
        return [fields for _, fields in numbered]

    return rows


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_a_file(read, name):
    for encoding in ENCODINGS[: -1 if "joined" in name else None]:
        for newline in "\n", "\r\n", "\r":
            assert read(name, FILES[name].replace("\n", newline).encode(encoding)) == ROWS


@pytest.mark.parametrize("name", FILES)
def test_any_of_them_may_be_gzipped(read, name):
    for encoding in "utf-8", "utf-16":
        data = FILES[name].encode(encoding)
        assert read(f"{name}.GZ", gzip.compress(data)) == ROWS
        assert read(name, gzip.compress(data[:9]) + gzip.compress(data[9:])) == ROWS  # as cat joins
        assert read(f"{name}.gz", data) == ROWS  # as a browser may leave it


def test_gzip_that_cannot_be_read(read):
    whole = gzip.compress(JSONL.encode())
    for bad in whole[:-1], whole[:40], whole[:-5] + bytes(5), whole[:10] + b"\xff" + whole[11:]:
        with pytest.raises(umbel.OptionError, match="cut off or damaged"):
            read("a.jsonl.gz", bad)
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    for data, words in (
        (archive.getvalue(), "a tar archive"),
        (gzip.compress(whole), "compressed. Unpack"),
        (gzip.compress(b"PAR1"), "Parquet.*Unpack"),
    ):
        with pytest.raises(umbel.OptionError, match=words):
            read("a.gz", data)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_and_a_prompt_file_share_their_decoding(read, encoding):
    data = " Café “x”\r\n\r\n007, b\r\n".encode(encoding)
    assert read("a.txt", data) == [{"prompt": " Café “x”"}, {"prompt": "007, b"}]
    file = io.BytesIO(data)
    file.name = "a.txt"
    assert read_prompt(file) == " Café “x”\n\n007, b"


def test_names_are_found_in_any_case_and_kept_as_they_are(read):
    (row,) = read("a.csv", " ID ,Review Text\n1,Good\n", template="{id}: {review_text}")
    assert row == {"ID": "1", "Review Text": "Good"}
    assert Recipe({}, template="{id}: {review_text}").request(row).prompts == ["1: Good"]
    assert field({"Prompt": 1, "prompt": 2}, "prompt") == 2
    with pytest.raises(umbel.OptionError, match="'Prompt' and 'PROMPT' could both be"):
        field({"Prompt": 1, "PROMPT": 2}, "prompt")


def test_plain_rows(read):
    assert read("a.txt", "a\u2028b\x0cc\n", template="Sum: {text}") == [{"text": "a\u2028b\x0cc"}]
    assert read("a.json", '["a", "b"]') == [{"prompt": "a"}, {"prompt": "b"}]
    assert read("a.csv", 'Prompt\na, b; c\n"d\ne"\n') == [{"Prompt": "a, b; c"}, {"Prompt": "d\ne"}]
    assert read("a.tsv", 'id\tprompt\n1\t"Hi" she said\n')[0]["prompt"] == '"Hi" she said'
    assert read("a.csv", ",prompt,n\n0,a\n") == [{"column 1": "0", "prompt": "a", "n": ""}]
    assert read("a.csv", f"prompt\n{'a' * 300_000}\n") == [{"prompt": "a" * 300_000}]
    assert read("a.txt", '{"a": 1}\n', format="text") == [{"prompt": '{"a": 1}'}]
    assert read("a.txt", "猫です\n".encode("shift_jis"), encoding="sjis") == [{"prompt": "猫です"}]
    assert read("a.csv", "") == read("a.json", "[]") == read("a.csv", "prompt\n") == []


def test_a_first_line_that_is_a_list_is_a_bad_row_and_no_array(read):
    bad, good = read("a.jsonl", '["a", "b"]\n{"prompt": "c"}\n')
    assert (type(bad), good) == (Unreadable, {"prompt": "c"})


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_short_texts_and_the_name_that_a_job_stores(tmp_path, encoding):
    stored = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
    for text in "à é", "5 €", "¿Qué?", "½ « 3°", "Hyvää päivää", "“Hi” — ok…", "• a":
        (path := tmp_path / "a.txt").write_text(f"{text}\n", encoding)
        file = InputFile(path, Recipe({}).wanted)
        assert list(file.rows()) == [(0, {"prompt": text})]
        assert file.identity["encoding"] == stored.get(encoding, encoding)


def test_utf8_is_never_taken_for_anything_else(read):
    for text in "£", "¿?", "🦉", "→ ±", "\u00a0x":
        assert read("a.txt", text) == [{"prompt": text}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_a_guess(read, encoding):
    with pytest.warns(umbel.UmbelWarning, match=encoding.upper()):
        assert read("a.txt", "hi\n".encode(encoding)) == [{"prompt": "hi"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_sample_may_end_within_a_character(read, encoding):
    for margin in range(1, 9):
        text = "a" * margin + "a 🦉" * 2000
        assert read("a.txt", text.encode(encoding)) == [{"prompt": text}]


@pytest.mark.parametrize(
    ("encoding", "damage"),
    [("utf-8", b"\xe2\x80"), ("utf-8-sig", b"\xff" * 9), ("utf-16", b"\x3d\xd8")],
)
def test_a_damaged_first_row_does_not_change_the_encoding(read, encoding, damage):
    mark = "".encode(encoding)
    bad, good = read(
        "a.txt", mark + damage + "cut\nnaïve café\n".encode(encoding).removeprefix(mark)
    )
    assert (type(bad), good) == (Unreadable, {"prompt": "naïve café"})


@pytest.mark.parametrize("symbols", ["€5", "£", "…", "½ ¾ ± °"])
def test_windows_1252_with_nothing_but_symbols_beyond_ascii(read, symbols):
    rows = read("a.txt", f"What does it cost?\n{symbols}\n".encode("cp1252"))
    assert rows == [{"prompt": "What does it cost?"}, {"prompt": symbols}]


def test_an_array_as_python_writes_gaps_in_it(read, monkeypatch):
    text = '[{"prompt": "NaN \\" Infinity", "x": NaN, "y": -Infinity}]```\x1a\n'
    for size in range(1, len(text)):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert read("a.json", text) == [{"prompt": 'NaN " Infinity', "x": None, "y": -math.inf}]


def test_a_guess_is_told(read):
    with pytest.warns(umbel.UmbelWarning, match="Line 300001 .* Windows-1252"):
        assert read("a.txt", b"    \n" * 300_000 + b"caf\xe9\n") == [{"prompt": "café"}]
    with pytest.warns(umbel.UmbelWarning, match="line 2.*'March'"):
        read("a.csv", "March\nprompt\na\n")


@pytest.mark.parametrize(
    ("name", "bad", "words"),
    [
        ("a.csv", b'2,"unclosed', "does not end with its quote"),
        ("a.csv", b"2,a, b", "more cells"),
        ("a.csv", b"2,\xff", "not valid text"),
        ("a.jsonl", b'{"prompt": "cut', "not valid JSON"),
        ("a.jsonl", b'{"prompt": "\\ud800"}', "not valid text"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        ("a.jsonl", b"[1]", "should be an object"),
        ("a.jsonl", b'{"a": ' + b"[" * 99 + b"]" * 99 + b"}", "nested"),
        ("a.jsonl", b"[" * 99_999, "nested"),
        ("a.jsonl", b"9" * 9999, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_spoils_no_other(read, name, bad, words):
    good = ('1,"é"\n' if name == "a.csv" else '{"id": "1", "prompt": "é"}\n').encode()
    top = b"id,prompt\n" if name == "a.csv" else b"\n"
    first, middle, *rest = read(name, top + good + bad + b"\n" + good * 2)
    assert [first, *rest] == [{"id": "1", "prompt": "é"}] * 3
    assert isinstance(middle, Unreadable)
    assert middle.reason.startswith("Line 3 ")
    assert words in middle.reason


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", "id,text\n1,a\n", "no header with 'prompt'.*'id,text'.*--column"),
        ("a.csv", "prompt,prompt\na,b\n", "2 columns named 'prompt'"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "Line 1 or line 2"),
        ("a.jsonl", '{"text": "a"}\n', r"has \['text'\].*--column"),
        ("a.json", '{"data": [{"prompt": "a"}]}', r"has \['data'\]"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": b}]', "at line 2"),
        ("a.json", '[{"prompt": "a"}', "cut off"),
        ("a.json", '[\n"a"]\n"b', "cut off"),
        ("a.json", '["a",\n"b",\n]', "at line 3 .*']'"),
        ("a.json", '["a\tb"]', "at line 1 .*control character"),
        ("a.json", '["a", ' + "[" * 9999, "nested too deep"),
        ("a.txt", JSONL, "--format jsonl"),
        ("a.txt", json.dumps(ROWS, indent=1), "--format json,"),
        ("a.txt", delimited("\t").encode("utf-16"), "--format csv"),
        ("a.txt", "ok\nПривет, как дела? Это тест.\n".encode("cp1251"), "Line 2 .*--encoding"),  # noqa: RUF001
        ("a.txt", "猫です。\n".encode("shift_jis"), "Line 1 .*--encoding"),
        ("a.txt", "写一个故事\n".encode("gbk"), "Line 1 .*--encoding"),
        ("a.txt", "é\n".encode() + "à é\n".encode("cp1252"), "Line 2 .*a mix"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "compressed"),
        ("a.txt", bytes(99), "NUL"),
        ("a.parquet", b"PAR1 and no more", "cut off"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_refusal_names_its_cause(read, name, data, words):
    with pytest.raises(umbel.OptionError, match=words):
        read(name, data)


def test_an_array_is_read_in_pieces(read, monkeypatch):
    rows = [*ROWS, {"prompt": "a", "x": [-1.5e-7, True, {}]}]
    for size in range(1, 40):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        *ours, number = read("a.json", json.dumps([*rows, -12.5e-9], indent=size % 3 or None))
        assert ours == rows
        assert "-1.25e-08" in number.reason


def test_a_bad_item_of_an_array_spoils_no_other(read):
    good = {"prompt": "é", "seed": 2**64 - 1, "x": [0.1, {"item": None}]}
    bad = [rb'"a\ud83d b"', b'"\xff"', b'{"prompt": "a", "prompt": "b"}', b"[1]"]
    item = json.dumps(good, ensure_ascii=False).encode()
    first, *rest, last = read("a.json", b"[" + b",\n".join([item, *bad, item]) + b"]")
    assert first == last == good
    words = "not valid text", "not valid text", "'prompt' twice", "should be an object"
    for line, (row, expected) in enumerate(zip(rest, words, strict=True), 2):
        assert f"line {line} " in row.reason
        assert expected in row.reason


@pytest.mark.parametrize("item", ['"%s"', '{"prompt": "%s"}', '{"prompt": ["%s"]}'])
def test_an_array_on_one_line_is_not_held_in_memory(tmp_path, item):
    (path := tmp_path / "a.json").write_text(f"[{', '.join([item % ('a' * 50_000)] * 800)}]")
    file = InputFile(path, Recipe({}).wanted)
    tracemalloc.start()
    count = sum(1 for _ in file.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 800
    assert peak < 2**21


def test_parquet_values_become_those_of_json(read):
    columns = {
        "prompt": [b"a", b"b"],
        "day": [datetime.date(2024, 2, 1), None],
        "price": [decimal.Decimal("1.50"), None],
        "blob": [b"\xff", None],
        "map": pa.array([[(5, 1.0)], None], pa.map_(pa.int8(), pa.float32())),
        "time": pa.array([0, 2**60], pa.timestamp("ms")),
    }
    pq.write_table(pa.table(columns), file := io.BytesIO())
    good, bad = read("told by its contents", file.getvalue())
    assert list(good.values()) == [
        *("a", "2024-02-01", "1.50", "/w=="),
        *({"5": 1.0}, "1970-01-01T00:00:00"),
    ]
    assert isinstance(bad, Unreadable)


def test_an_input_that_changes_ends_the_job(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\nb\n")
    rows = InputFile(path, Recipe({}).wanted).rows()
    next(rows)
    path.write_text("a\nb\nc\n")
    with pytest.raises(umbel.UmbelError, match="changed"):
        next(rows)
