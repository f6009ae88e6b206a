"""Results as Arrow columns, and a job's finished lines as a Parquet file."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from umbel.jobs.lines import Tally
from umbel.jobs.manifest import Manifest

_GROUP_BYTES = 1 << 22  # of lines
_MOST_FIELDS = 1000
_MISFIT = (pa.ArrowException, ValueError, TypeError, OverflowError)

_JSON = pa.json_()  # for values of no one type; it is stored as plain text
_TOKENS, _LOGPROBS = pa.list_(pa.int32()), pa.list_(pa.float64())
_ALTERNATIVES = pa.list_(
    pa.struct({"id": pa.int32(), "text": pa.string(), "logprob": pa.float64()})
)
_COMPLETION = {
    "text": pa.string(),
    "tokens": _TOKENS,
    "logprobs": _LOGPROBS,
    "top_logprobs": pa.list_(_ALTERNATIVES),
    "finish_reason": pa.string(),
    "end_token": pa.int32(),
    "end_logprob": pa.float64(),
    "stop_string": pa.string(),
    "score": pa.float64(),
    "end_top_logprobs": _ALTERNATIVES,
    "content": pa.string(),
    "reasoning": pa.string(),
    "tool_calls": pa.list_(pa.struct(dict.fromkeys(["id", "name", "arguments"], pa.string()))),
    "reasoning_tokens": pa.int32(),
}


def results_table(
    records: list[dict[str, Any]],
    inputs: pa.Array,
    *,
    scored: bool,
    numbered: bool = False,
    parsed: pa.DataType | None = None,
) -> pa.Table:
    """`numbered` is for rows with labels of their own, and `parsed` comes from `parsed_type`."""
    with_schema = {} if parsed is None else {"parsed": pa.string() if parsed == _JSON else parsed}
    completion = _COMPLETION | ({"probability": pa.float64()} if scored else {}) | with_schema
    types = {
        "row": pa.int64(),
        **({"label": pa.string()} if scored else {}),
        **({"label_index": pa.int32()} if numbered else {}),
        "text": pa.string(),
        **with_schema,
        "prompt_tokens": _TOKENS,
        "completions": pa.list_(pa.struct(completion)),
        "seed": pa.int64(),
        "prompt_logprobs": _LOGPROBS,
        "prompt_top_logprobs": pa.list_(_ALTERNATIVES),
        "healed_token": pa.int32(),
        "error": pa.string(),
    }
    if parsed == _JSON:
        records = list(map(_parsed_as_json, records))
    table = pa.Table.from_pylist(list(map(_storable, records)), pa.schema(types))
    return table.append_column("input", inputs)


def parsed_type(groups: Callable[[], Iterable[list[dict[str, Any]]]]) -> pa.DataType | None:
    """The one that all the parsed objects fit, or else JSON. None if no row has a schema."""

    def values() -> Iterator[list[Any]]:
        for records in groups():
            if with_schema := [record for record in records if "parsed" in record]:
                yield [each["parsed"] for record in with_schema for each in record["completions"]]

    kind = None
    for group in values():
        kind = _widened(pa.null() if kind is None else kind, group)
        if kind is None or kind.num_fields > _MOST_FIELDS:
            return _JSON
    return kind if kind is None or all(_fits(kind, group) for group in values()) else _JSON


def _parsed_as_json(record: dict[str, Any]) -> dict[str, Any]:
    if "parsed" not in record:
        return record
    completions = [each | {"parsed": _json(each["parsed"])} for each in record["completions"]]
    return record | {"parsed": completions[0]["parsed"], "completions": completions}


def _storable(record: dict[str, Any]) -> dict[str, Any]:
    """Seeds count modulo 2**64. Arguments have another type for each tool, so they are JSON."""

    def with_json(completion: dict[str, Any]) -> dict[str, Any]:
        calls = completion.get("tool_calls")  # an older Umbel's lines lack it
        calls = calls and [
            call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
            for call in calls
        ]
        return completion | {"tool_calls": calls}

    if "completions" not in record:
        return record
    seed = record["seed"] - 2**64 * (record["seed"] >= 2**63)
    return record | {"seed": seed, "completions": list(map(with_json, record["completions"]))}


def convert(lines: Path, file: BinaryIO, manifest: Manifest, tally: Tally) -> None:
    types = _input_types(lines)
    options = manifest.settings["options"]
    numbered = "score_column" in options
    parsed = parsed_type(partial(_groups, lines, having=b'"parsed": '))
    scored = numbered or bool(options["score"])
    table = partial(results_table, scored=scored, numbered=numbered, parsed=parsed)
    schema = table([], _inputs([], types)).schema
    schema = schema.with_metadata({"umbel_job": manifest.dump(), "umbel_tally": json.dumps(tally)})
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for records in _groups(lines):
            writer.write_table(table(records, _inputs(records, types)))


def tally_of(path: Path, manifest: Manifest) -> Tally | None:
    """None unless the file is that job's output."""
    with suppress(*_MISFIT, KeyError, OSError):
        notes = pq.read_metadata(path).metadata
        if notes[b"umbel_job"].decode() == manifest.dump():
            return Tally(*json.loads(notes[b"umbel_tally"]))
    return None


def _groups(lines: Path, having: bytes = b"") -> Iterator[list[dict[str, Any]]]:
    with lines.open("rb") as file:
        while group := file.readlines(_GROUP_BYTES):
            yield [json.loads(line) for line in group if having in line]


def _input_types(lines: Path) -> dict[str, pa.DataType | None]:
    """For each field of the input, the type that all its values fit. None if there is none."""
    types: dict[str, pa.DataType | None] = {}
    for records in _groups(lines):
        for name in dict.fromkeys(name for r in records for name in r["input"] or ()):
            types[name] = _widened(types.get(name, pa.null()), _values(records, name))
        if len(types) > _MOST_FIELDS:
            return {}
    for records in _groups(lines):  # an early integer may be too large for a later float's column
        for name, kind in types.items():
            if kind is not None and not _fits(kind, _values(records, name)):
                types[name] = None
    return types


def _widened(kind: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    with suppress(*_MISFIT):
        if kind is not None:
            both = [pa.schema({"value": each}) for each in (kind, pa.array(values).type)]
            return pa.unify_schemas(both, promote_options="permissive")[0].type
    return None


def _fits(kind: pa.DataType, values: list[Any]) -> bool:
    with suppress(*_MISFIT):
        column = pa.array(values, kind)
        pq.write_table(pa.table({"value": column[:0]}), io.BytesIO())  # it has no empty struct
        return True
    return False


def _values(records: list[dict[str, Any]], name: str) -> list[Any]:
    return [(record["input"] or {}).get(name) for record in records]


def _inputs(records: list[dict[str, Any]], types: dict[str, pa.DataType | None]) -> pa.Array:
    if not types:
        return _as_json([record["input"] for record in records])
    columns = [
        _as_json(_values(records, name)) if kind is None else pa.array(_values(records, name), kind)
        for name, kind in types.items()
    ]
    missing = pa.array([record["input"] is None for record in records], pa.bool_())
    return pa.StructArray.from_arrays(columns, list(types), mask=missing)


def _as_json(values: list[Any]) -> pa.Array:
    return pa.array(list(map(_json, values)), pa.string())


def _json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)
