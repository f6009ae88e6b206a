"""The GGUF reader, against the `gguf` package's writer and against damage."""

import struct
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import umbel
from tests.support import tiny
from tests.support.gguf_files import Contents, Type, llama
from tests.support.refusals import refusal
from umbel.checkpoints.gguf.reader import read_gguf
from umbel.model.quantised import BLOCKS, as_stored
from umbel.model.weights import HELD_AS

Value = gguf.GGUFValueType
KINDS = {name: Type[name.upper()] for name in BLOCKS} | {
    "float32": Type.F32,
    "float16": Type.F16,
    "bfloat16": Type.BF16,
    "float64": Type.F64,
}
VALUES = {
    **{Value[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Value[f"INT{b}"]: st.integers(-(2 ** (b - 1)), 2 ** (b - 1) - 1) for b in (8, 16, 32, 64)},
    **{Value[f"FLOAT{bits}"]: st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    Value.BOOL: st.booleans(),
    Value.STRING: st.text(),
}
KEYS = st.one_of(
    st.tuples(st.just(kind), values | st.lists(values, min_size=1, max_size=4))
    for kind, values in VALUES.items()
)
TENSORS = st.tuples(
    st.sampled_from(list(KINDS)), st.lists(st.integers(1, 3), min_size=1, max_size=4)
)
NAMES = st.text(min_size=1, max_size=9)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(
    keys=st.dictionaries(NAMES, KEYS, max_size=4),
    tensors=st.dictionaries(NAMES, TENSORS, min_size=1, max_size=4),
    alignment=st.sampled_from([1, 8, 32, 256]),
    cut=st.floats(0, 1, exclude_max=True),
)
def test_what_gguf_writes_is_read_back(tmp_path_factory, keys, tensors, alignment, cut):
    path, stored = tmp_path_factory.getbasetemp() / "any.gguf", {}
    writer = gguf.GGUFWriter(path, "any")
    writer.add_custom_alignment(alignment)
    for key, (kind, value) in keys.items():
        writer.add_key_value(key, value, *[Value.ARRAY] * isinstance(value, list), kind)
    for name, (dtype, (*leading, blocks)) in tensors.items():
        shape = *leading, blocks * gguf.GGML_QUANT_SIZES[KINDS[dtype]][1]
        stored[name] = np.random.default_rng(len(stored)).integers(256, size=shape, dtype=np.uint8)
        writer.add_tensor(name, stored[name], raw_dtype=KINDS[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    file = read_gguf(path)
    for key, (kind, value) in keys.items():
        is_array = isinstance(value, list) and kind != Value.STRING
        found = file.metadata[key].tolist() if is_array else file.metadata[key]
        assert (found, type(found)) == (value, type(value))
    assert file.tensors.keys() == tensors.keys()
    for name, (dtype, (*leading, blocks)) in tensors.items():
        tensor, weights = file.tensors[name], gguf.GGML_QUANT_SIZES[KINDS[dtype]][0]
        assert (tensor.dtype, tensor.shape) == (dtype, (*leading, blocks * weights))
        assert as_stored(tensor).whole().tobytes() == stored[name].tobytes()
        assert tensor.whole().dtype == HELD_AS.get(dtype, np.float32)

    data = path.read_bytes()
    path.write_bytes(data[: int(cut * (len(data) - -stored[name].size % alignment))])
    with pytest.raises(umbel.CheckpointError, match=r"cut off|does not start"):
        read_gguf(path)


def test_threads_read_at_once(path):
    values = np.arange(4000 * 64, dtype=np.float32).reshape(4000, 64)
    tensor = read_gguf(Contents("any", {}, {"t": values}).write(path)).tensors["t"]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(tensor.read, range(4000), range(1, 4001)))
    assert_array_equal(np.concatenate(rows), values)


def after(data, text):
    return data.index(text.encode()) + len(text)


QUERY = "blk.0.attn_q.weight"  # then the number of axes (4 bytes), they (16), type (4), offset (8)


@pytest.mark.parametrize(
    ("text", "skip", "code", "value", "words"),
    [
        ("GGUF", 0, "<I", 1, "version 1 of GGUF"),
        ("GGUF", 0, ">I", 3, "big-endian"),
        ("GGUF", 4, "<Q", 2**60, f"claims {2**60} tensors"),
        ("GGUF", 4, "<Q", 60000, "cut off or damaged"),
        ("GGUF", 12, "<Q", 2**63, "keys"),
        ("GGUF", 20, "<Q", 2**40, "bytes in a name"),
        ("general.architecture", 0, "<I", 13, "unknown type 13"),
        ("general.architecture", 4, "<Q", 2**64 - 1, "'general.architecture' runs past"),
        ("ggml.tokens", 4, "<I", 9, "unknown type 9"),
        ("ggml.tokens", 8, "<Q", 2**40, "items in 'tokenizer.ggml.tokens'"),
        ("ggml.tokens", 8, "<Q", 2**22, "'tokenizer.ggml.tokens' runs past"),
        ("ggml.token_type", 8, "<Q", 2**22, "'tokenizer.ggml.token_type' runs past"),
        ("ggml.bos_token_id", -12, "3s", b"eos", "'tokenizer.ggml.eos_token_id' twice"),
        ("general.alignment", 4, "<I", 24, "power of two"),
        (QUERY, -8, "1s", b"k", "'blk.0.attn_k.weight' twice"),
        (QUERY, 0, "<I", 2**31, "axes"),
        (QUERY, 4, "<Q", 0, "cannot have the shape"),
        (QUERY, 4, "<Q", 33, "cannot have the shape"),
        (QUERY, 12, "<Q", 2**62, "ends at byte"),
        (QUERY, 20, "<I", 99, "GGML type 99"),
        (QUERY, 24, "<Q", 32, "overlaps 'token_embd.weight'"),
        (QUERY, 24, "<Q", 2**20 + 1, "not aligned"),
        (QUERY, 24, "<Q", 2**63, "ends at byte"),
    ],
)
def test_damage_is_named(path, text, skip, code, value, words):
    data = bytearray(llama().write(path, Type.Q8_0, alignment=32).read_bytes())
    struct.pack_into(code, data, after(data, text) + skip, value)
    path.write_bytes(data)
    assert words in refusal(path)


def test_a_download_that_left_zeros_costs_little_memory(path):
    data = llama().write(path).read_bytes()
    with path.open("r+b") as file:
        file.truncate(after(data, "ggml.tokens") + 99)
        file.truncate(2**33)
    tracemalloc.start()
    message, (_, peak) = refusal(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "damaged" in message
    assert peak < 2**24


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "does not start as a GGUF file"),
        (b"<!doctype html>", "does not start as a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "general.architecture is missing"),
    ],
)
def test_other_things_under_the_name(path, data, words):
    path.write_bytes(data)
    assert words in refusal(path)


def tokens_of(source, **options):
    with umbel.load(source, threads=1, cache_memory="1MB", **options) as lm:
        return lm.generate("Once upon", max_tokens=9, ignore_eos=True).completions[0].tokens


def test_version_2_under_any_name(path):
    data = bytearray(llama().write(path).read_bytes())
    data[4] = 2
    (blob := path.with_name("sha256-0f")).write_bytes(data)
    assert tokens_of(blob) == tokens_of(path)


def test_a_split_file(path, tmp_path_factory):
    expected = tokens_of(llama().write(tmp_path_factory.mktemp("whole") / "model.gguf"))
    llama().write(path, split_max_tensors=8, small_first_shard=True)
    parts = sorted(path.parent.iterdir())
    assert len(parts) == 4
    for source in *parts, path.parent:
        assert tokens_of(source) == expected
    parts[2].rename(path)
    assert "-00001-of-00004.gguf" in refusal(path)
    assert f"{parts[2]} is missing. It is part 3 of 4" in refusal(parts[0])
    parts[2].write_bytes(parts[1].read_bytes())
    assert "not split from one file" in refusal(parts[0])


def test_a_folder_of_files(tmp_path):
    expected = tokens_of(llama().write(tmp_path / "a-F32.gguf"))
    for name in "mmproj-F16.gguf", "a.mmproj-Q8_0.gguf", "imatrix.gguf", "._a-F32.gguf":
        (tmp_path / name).touch()
    assert tokens_of(tmp_path) == expected
    (tmp_path / "b").mkdir()
    for name in "b/b.gguf", "b.gguf":
        other = tokens_of(llama(seed=1).write(tmp_path / name))
    assert "several GGUF models (a-F32.gguf, b.gguf)" in refusal(tmp_path)
    assert tokens_of(tmp_path, checkpoint="b.gguf") == tokens_of(tmp_path, checkpoint="b") == other
    assert other != expected
    assert umbel.load(tiny.write_llama(tmp_path)).info.width == 42  # safetensors come first
    assert "only as a whole model" in refusal(tmp_path, adapter=tmp_path / "b.gguf")


def test_opening_imports_no_gguf_package(path):
    code = "import sys, umbel; umbel.load(sys.argv[1]); sys.exit('gguf' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, llama().write(path, Type.Q8_0)], check=True)
