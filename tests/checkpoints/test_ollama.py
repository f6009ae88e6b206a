"""Loading from stores that are laid out as Ollama's source code lays them out."""

import json
import sys
from hashlib import sha256

import pytest

import umbel
from tests.support import gguf_tokenizers, shell
from tests.support.refusals import refusal
from umbel.checkpoints import ollama
from umbel.checkpoints.locate import locate_model

LIBRARY = "manifests/registry.ollama.ai/library"


class Store:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def blob(self, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = sha256(data).hexdigest()
        (self.folder / f"blobs/sha256-{digest}").write_bytes(data)
        return {"digest": f"sha256:{digest}", "size": len(data)}

    def manifest(self, config=None, **layers):
        kind = "application/vnd.ollama.image.{}".format
        listed = [{"mediaType": kind(k.rstrip("_")), **self.blob(v)} for k, v in layers.items()]
        return {"schemaVersion": 2, "config": self.blob(config or {}), "layers": listed or None}

    def name(self, place, manifest):
        path = self.folder / place
        path.parent.mkdir(parents=True, exist_ok=True)
        if place.startswith("manifests-v2"):
            path.symlink_to("../../../../blobs/" + self.blob(manifest)["digest"].replace(":", "-"))
        else:
            path.write_text(json.dumps(manifest))

    def add(self, place=f"{LIBRARY}/tiny/latest", **layers):
        self.name(place, self.manifest(**layers))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "models"))
    return Store(tmp_path / "models")


@pytest.fixture
def weights(tmp_path):
    return gguf_tokenizers.write(tmp_path / "tiny.gguf")


def found(name):
    return locate_model(f"ollama:{name}", None, with_tokenizer=True).read_bytes()


def test_a_model_runs_as_its_file_does_and_the_store_is_untouched(store, weights, llama_folder):
    store.add(model=weights.read_bytes(), license=b"MIT", projector=b"GGUF")
    before = {path: path.stat().st_mtime_ns for path in store.folder.rglob("*")}
    with umbel.load("ollama:tiny") as named, umbel.load(weights) as plain:
        assert named.generate("An", max_tokens=9).text == plain.generate("An", max_tokens=9).text
        assert named.info.source == "ollama:tiny"
    with umbel.load(llama_folder, tokenizer="ollama:tiny") as lm:
        assert lm.tokenizer.encode("An umbel") == plain.tokenizer.encode("An umbel")
    assert {path: path.stat().st_mtime_ns for path in store.folder.rglob("*")} == before


def test_a_batch_job_warns_once_and_notices_a_tag_that_moved(store, weights, tmp_path):
    store.add(model=weights.read_bytes(), params={"temperature": 0.6})
    (tmp_path / "in.txt").write_text("An\nThe\n")
    paths = tmp_path / "in.txt", tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "umbel", "batch", *paths, "-mollama:tiny", "--max-tokens=2"]
    assert shell.run(command)[1].count("its parameters") == 1
    paths[1].write_text(paths[1].read_text().splitlines(keepends=True)[0])
    store.add(model=weights.read_bytes()[:-32] + bytes(32))
    assert "different model" in shell.run(command, status=2)[1]


def test_names(store):
    places = {
        "tiny Tiny:LATEST library/tiny ollama.com/library/tiny:latest": f"{LIBRARY}/tiny/latest",
        "tiny:1b-q4_k_m": f"{LIBRARY}/tiny/1b-q4_K_M",
        "me/tiny https://ollama.com/me/tiny": "manifests/registry.ollama.ai/me/tiny/latest",
        "hf.co/acme/Tiny-GGUF:Q8_0": "manifests/hf.co/acme/Tiny-GGUF/Q8_0",
        "hf.co/library/tiny": "manifests/hf.co/library/tiny/latest",
        "box:5000/me/tiny": "manifests-v2/box%3A5000/me/tiny/latest",
        "new": "manifests-v2/ollama.com/library/new/latest",
    }
    store.add(f"{LIBRARY}/new/latest", model=b"from before the store's second layout")
    for place in places.values():
        store.add(place, model=place.encode())
    for names, place in places.items():
        assert {found(name) for name in names.split()} == {place.encode()}
    listed = "box:5000/me/tiny:latest, hf.co/acme/Tiny-GGUF:Q8_0, hf.co/library/tiny:latest, me/"
    assert listed in refusal("ollama:tiny:7b")
    assert "ollama:tiny:7b" in refusal("tiny:7b")
    assert "revision" in refusal("ollama:tiny", umbel.OptionError, revision="main")
    assert "folder" in refusal("ollama:hf.co/library/tiny", umbel.OptionError, checkpoint="x")


def test_the_users_store_comes_before_the_services(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(
        ollama, "_USUAL_STORES", (ollama._USUAL_STORES[0], str(tmp_path / "service"))
    )
    assert ".ollama/models (No such file or directory) or" in refusal("ollama:tiny")
    Store(tmp_path / "service").add(model=b"service")
    assert found("tiny") == b"service"
    Store(tmp_path / ".ollama/models").add(model=b"user")
    assert found("tiny") == b"user"


@pytest.mark.parametrize("inline", [True, False])
def test_of_a_list_the_entry_with_a_gguf_file_is_taken(store, inline):
    entries = {"mlx": store.manifest(tensor=b"x"), "ggml": store.manifest(model=b"gguf")}
    listed = [{"runner": r, **(m if inline else store.blob(m))} for r, m in entries.items()]
    not_pulled = {"runner": "llamacpp", "digest": "sha256:" + "0" * 64}
    store.name("manifests-v2/ollama.com/library/tiny/latest", {"manifests": [not_pulled, *listed]})
    store.name("manifests-v2/ollama.com/library/tiny/mlx", {"manifests": [not_pulled, listed[0]]})
    assert found("tiny") == b"gguf"
    assert "no GGUF file" in refusal("ollama:tiny:mlx")


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"system": b"You are Mario."}, "its system prompt, 'You are Mario.'"),
        ({"params": {"stop": ["User:"]}}, '"stop": ["User:"]'),
        ({"messages": [{"role": "user"}]}, "its opening messages"),
        ({"template": b"{{ .Prompt }}"}, "its template"),
        ({"config": {"renderer": "qwen3.5"}}, "its template"),
    ],
)
def test_what_the_modelfile_added_is_not_dropped_in_silence(store, layers, words):
    store.add(model=b"gguf", **layers)
    with pytest.warns(umbel.UmbelWarning) as heard:
        found("tiny")
    assert [words in str(warning.message) for warning in heard] == [True]


def test_ollamas_template_is_never_taken_for_jinja(store, tmp_path):
    path = gguf_tokenizers.write(tmp_path / "bare.gguf", {"tokenizer.chat_template": None})
    store.add(model=path.read_bytes(), template=b"{{ .Prompt }}")
    with pytest.warns(umbel.UmbelWarning, match="its template"):
        lm = umbel.load("ollama:tiny")
    with lm, pytest.raises(umbel.OptionError, match="no chat template"):
        lm.generate([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"model": b"a", "adapter": b"b"}, "has a GGUF adapter"),
        ({"model": b"a", "model_": b"b"}, "in 2 parts"),
        ({"config": {"remote_host": "https://cloud.invalid"}}, "remote server"),
        ({"tensor": b"a"}, "no GGUF file"),
        ({"model": b"a", "params": b"{"}, "not valid JSON"),
    ],
)
def test_models_that_umbel_cannot_run_as_ollama_does(store, layers, words):
    store.add(**layers)
    assert words in refusal("ollama:tiny")


def test_a_damaged_store(store, weights):
    assert "remote server" in refusal("ollama:big:120b-cloud")
    manifest = store.manifest(model=weights.read_bytes())
    for digest, words in [
        ("sha256:" + "0" * 64, "Run: ollama pull tiny"),
        (f"../../{weights.name}", "should match pattern"),
        (str(weights), "should match pattern"),
        ("", "Run: ollama pull tiny"),
    ]:
        manifest["layers"][0]["digest"] = digest
        store.name(f"{LIBRARY}/tiny/latest", manifest)
        assert words in refusal("ollama:tiny")
    for text in "", "[]", '{"layers": 3}', '{"manifests": [' * 300 + "]}" * 300:
        (store.folder / LIBRARY / "tiny/latest").write_text(text)
        assert "tiny/latest" in refusal("ollama:tiny")


@pytest.mark.parametrize("name", ["../../../outside:latest", "/", "", "tiny:", "*", "a\0\nb"])
def test_a_name_never_becomes_a_path(store, name):
    store.add(model=b"a")
    store.add("outside/latest", model=b"b")
    assert "Ollama has no" in refusal(f"ollama:{name}")
