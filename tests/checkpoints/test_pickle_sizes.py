"""A small file cannot unpickle to a great deal, and real checkpoints are far below the limit."""

import codecs
import collections
import pickle
import struct
import tracemalloc
import zipfile

import pytest
import torch

import umbel
from tests.support import tiny
from tests.support.refusals import refusal
from tests.support.trained import Plain, write_run
from umbel.checkpoints import pickle_size
from umbel.checkpoints.pickles import read_plain_pickle
from umbel.checkpoints.torch_files import read_torch_file

MODEL = Plain(tiny.VOCAB + 1)
MANY = 200_000_000  # should a guard fail, this shows, and does not end the machine
TOO_LARGE, UNBOUNDED = "more than 512 MiB", "any amount of memory"


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def nested(wrap, times, value="a"):
    for _ in range(times):
        value = wrap(value)
    return value


def on_a_tpu(tensor, dtype):
    return Call(torch._utils._rebuild_device_tensor_from_cpu_tensor, tensor, dtype, "xla:0", False)


def itself():
    values = []
    values.append(values)
    return values


def lean_refusal(folder):
    tracemalloc.start()
    try:
        message = refusal(folder)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    return message


def rezip(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, changes.get(name.partition("/")[2], data))


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path, MODEL)


def add(run, value, zipped=True):
    saved = torch.load(run / "latest.pt") | {"extra": value}
    torch.save(saved, run / "latest.pt", _use_new_zipfile_serialization=zipped)


VALUES = {
    "shared lists": (nested(lambda x: [x, x], 24), TOO_LARGE),
    "a shared key": ({nested(lambda x: (x, x), 24): 1}, TOO_LARGE),
    "a shared text": (["a" * 100_000] * 2000, TOO_LARGE),
    "deep": (nested(lambda x: (x,), 150), "nested more than 100 deep"),
    "a circle": (itself(), "holds itself"),
}
CALLS = {
    "bytearray": Call(bytearray, MANY),
    "hex": nested(lambda x: Call(codecs.encode, x, "hex"), 27, b"a"),
    "indirect": Call(torch._tensor._rebuild_from_type_v2, bytearray, bytearray, (MANY,), {}),
    "a storage": Call(torch.UntypedStorage, MANY),
    "a tensor": Call(torch.Tensor, MANY),
    "an expanded tensor": torch.ones(1).expand(MANY),
    "a converted tensor": on_a_tpu(torch.ones(1).expand(500_000), torch.float64),
    "a set of elements": Call(set, torch.ones(1).expand(500_000)),
    "a pair of elements": Call(collections.OrderedDict, [torch.ones(1).expand(500_000)]),
}


@pytest.mark.parametrize("file", ["zip", "old format", "vocab.pkl", "merges.pkl"])
@pytest.mark.parametrize("name", VALUES)
def test_values_that_explode_when_they_are_walked(run, name, file):
    value, words = VALUES[name]
    if file.endswith(".pkl"):
        (run / file).write_bytes(pickle.dumps([value]))
    else:
        add(run, value, file == "zip")
    assert words in lean_refusal(run)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_calls_that_make_much_of_little(run, name, zipped):
    add(run, CALLS[name], zipped)
    assert UNBOUNDED in lean_refusal(run)


def test_a_list_that_is_filled_after_it_is_shared(run):
    """No pickler writes this, and each list would count as empty."""
    fill = [b"h%c(h%ch%ce0" % (n, n + 1, n + 1) for n in range(24)]
    empty = [b"]q%c" % n for n in range(25)]
    (run / "vocab.pkl").write_bytes(b"".join([b"\x80\x02", *empty, *fill, b"h\0."]))
    assert "holds itself" in lean_refusal(run)


@pytest.mark.parametrize("file", ["zip", "old format", "vocab.pkl"])
@pytest.mark.parametrize(
    "start", [b"X", b"B", b"\x8b", b"Nr"], ids=["text", "bytes", "int", "memo"]
)
def test_numbers_that_lie(run, start, file):
    data = b"\x80\x02" + start + struct.pack("<I", MANY // 4) + b"."
    if file == "zip":
        rezip(run / "latest.pt", {"data.pkl": data})
    elif file == "old format":
        (run / "latest.pt").write_bytes(pickle.dumps(torch.serialization.MAGIC_NUMBER, 2) + data)
    else:
        (run / file).write_bytes(data)
    assert "cut off" in lean_refusal(run)


@pytest.mark.parametrize("record", ["data.pkl", "byteorder", "version"])
def test_a_zip_bomb(run, record):
    rezip(run / "latest.pt", {record: bytes(50_000_000)}, zipfile.ZIP_DEFLATED)
    assert "compressed archive" in lean_refusal(run)


def test_a_huge_pickle_is_not_read(run):
    rezip(run / "latest.pt", {"data.pkl": bytes(pickle_size.LONGEST_PICKLE + 1)})
    assert TOO_LARGE in lean_refusal(run)


def test_many_small_objects(run, monkeypatch):
    monkeypatch.setattr(pickle_size, "_LIMIT", 16 << 20)
    (run / "vocab.pkl").write_bytes(b"\x80\x04(" + b"\x8f" * 200_000 + b"l.")  # 43 MB of sets
    assert "more than" in lean_refusal(run)


def test_weights_that_are_one_tensor_again_and_again(run):
    one = torch.ones(256, 256)
    torch.save({str(number): one for number in range(1000)}, run / "latest.pt")
    assert "to make 65,536,000 weights" in refusal(run)


@pytest.mark.parametrize("zipped", [True, False])
def test_harmless_forms_of_those_calls_load(run, zipped):
    marked = torch.ones(2)
    marked.note = "saved with another function"
    shared = {"lr": 0.1}
    values = [bytearray(b"ab"), bytearray(), {1, 2}, torch.Size([2]), marked, [shared] * 100]
    values += [collections.Counter(loss=torch.ones(())), torch.nn.Parameter(torch.ones(2))]
    add(run, [*values, torch.ones(1).expand(8, 1024), torch.eye(2).to_sparse()], zipped)
    MODEL.assert_same(umbel.load(run))


def test_tensors_that_were_saved_from_a_tpu_load(tmp_path):
    names = "float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"
    tensors = {name: torch.ones(2, dtype=getattr(torch, name)) for name in names}
    torch.save({name: on_a_tpu(t, t.dtype) for name, t in tensors.items()}, tmp_path / "model.pt")
    assert tuple(t.dtype for t in read_torch_file(tmp_path / "model.pt")[0].values()) == names


def test_a_file_with_no_checksums_loads(run):
    torch.serialization.set_crc32_options(False)
    try:
        add(run, None)
    finally:
        torch.serialization.set_crc32_options(True)
    MODEL.assert_same(umbel.load(run))


def test_torchscript_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/constants.pkl", pickle.dumps((), 2))
    assert "TorchScript" in refusal(tmp_path)


def test_a_tenth_of_the_limit_holds_a_large_run(tmp_path, monkeypatch):
    """A model of 70 billion weights has 723 tensors, and GPT-2 has 50,257 tokens."""
    monkeypatch.setattr(pickle_size, "_LIMIT", pickle_size._LIMIT // 10)
    weights = {f"layers.{n}.weight": torch.ones(2, 2, requires_grad=True) for n in range(1000)}
    optimizer = torch.optim.AdamW(weights.values())
    sum(weight.sum() for weight in weights.values()).backward()
    optimizer.step()
    saved = {"model": weights, "optimizer": optimizer.state_dict(), "losses": [0.5] * 100_000}
    torch.save(saved, tmp_path / "ckpt.pt")
    assert len(read_torch_file(tmp_path / "ckpt.pt")[0]) == 1000
    tokens = {number: b"%06d" % number for number in range(50_257)}
    tables = {"vocab": tokens, "merges": [(token[:3], token[3:]) for token in tokens.values()]}
    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps(tables))
    assert read_plain_pickle(tmp_path / "vocab.pkl") == tables
