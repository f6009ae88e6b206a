"""Loading by name, against a stand-in for the hub on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.support import gguf_tokenizers, oracle, tiny
from tests.support.seq2seq_models import write_marian_tokenizer

COMMIT = "a" * 40
LISTING = "the list of files"
NOT_FOUND = 404, {}
LIMITED = 429, {"X-Error-Message": "We had to rate limit you"}
# The client waits for half a minute before it gives up on some answers.
IMPATIENT = "import time; time.sleep = lambda _: None; from umbel.cli.main import main; main()"

# Several loads in one process. Each prints the file that it ran, or its error.
LOADS = """
import json, sys, time, umbel
time.sleep = lambda _: None
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.options import LoadOptions
for source, options in json.loads(sys.argv[1]):
    try:
        print(open_checkpoint(source, LoadOptions(**options)).saved.origin.name)
    except umbel.UmbelError as error:
        print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        name = path.split("/", 5)[-1]
        paths = (file for file in hub.folder.rglob("*") if file.is_file())
        files = {str(file.relative_to(hub.folder)): file.read_bytes() for file in paths}
        if refusal := hub.refused.get(LISTING if path.startswith("/api/") else name):
            self.reply(refusal[0], b"{}", refusal[1])
        elif re.fullmatch("/api/models/acme/tiny(/revision/main)?", path):
            self.describe(*hub.moved or (COMMIT, files))
        elif path == f"/api/models/acme/tiny/revision/{COMMIT}" and hub.lists_commits:
            self.describe(COMMIT, files)
        elif path.startswith("/api/models/acme/tiny/tree/"):
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, entries)
        elif path.startswith("/acme/tiny/resolve/") and name in files:
            self.reply(200, files[name])
        else:
            self.reply(404, b"{}")

    do_HEAD = do_GET  # noqa: N815

    def describe(self, commit, files):
        siblings = [{"rfilename": name} for name in files]
        self.reply(200, {"id": "acme/tiny", "sha": commit, "siblings": siblings})

    def reply(self, status, body, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in dict(headers).items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama_folder, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = shutil.copytree(llama_folder, tmp_path / "hub")
        (server.folder / "onnx_model.onnx").write_text("not needed")
        server.requests, server.refused = [], {}
        server.moved, server.lists_commits = None, True

        def python(code, *arguments, **variables):
            address = f"http://127.0.0.1:{server.server_port}"
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
            settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), **variables}
            settings["HF_HUB_VERBOSITY"] = "error"  # it logs each retry
            command = [sys.executable, "-c", code, *arguments]
            return subprocess.run(command, env=inherited | settings, capture_output=True, text=True)

        def download(patterns=None):
            """As another tool would."""
            call = f"snapshot_download('acme/tiny', allow_patterns={patterns})"
            result = python(f"import huggingface_hub; huggingface_hub.{call}")
            assert result.returncode == 0, result.stderr

        server.info, server.download = partial(python, IMPATIENT, "info", "--json", "-m"), download
        server.python = python
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def assert_fails(result, words):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert words in line


def assert_warns(result, *words):
    assert result.returncode == 0, result.stderr
    (line,) = result.stderr.splitlines()
    assert all(each in line for each in ("warning", *words))
    return json.loads(result.stdout)


def test_a_model_downloads_once_and_then_needs_no_network(hub):
    first = hub.info("acme/tiny")
    assert json.loads(first.stdout)["has_chat_template"]
    assert not any("onnx" in path for path in hub.requests)
    assert f"/acme/tiny/resolve/{COMMIT}/model.safetensors" in hub.requests
    hub.requests.clear()
    again = hub.info("acme/tiny")
    assert (again.stdout, again.stderr) == (first.stdout, "")
    assert hub.requests == []


@pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
def test_marians_three_tokenizer_files_download(hub):
    write_marian_tokenizer(hub.folder)
    result = hub.info("acme/tiny")
    assert (result.stderr, "Marian" in result.stdout) == ("", True)


def test_a_multimodal_models_template_in_a_file_of_its_own(hub):
    config = json.loads((hub.folder / "config.json").read_text())
    tiny.edit_json(hub.folder / "config.json", model_type="mistral3", text_config=config)
    tiny.edit_json(hub.folder / "tokenizer_config.json", chat_template=None)
    (hub.folder / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert json.loads(hub.info("acme/tiny").stdout)["has_chat_template"]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "model.safetensors"])
def test_an_interrupted_download_is_finished_next_time(hub, file):
    hub.refused = {file: NOT_FOUND}
    assert_fails(hub.info("acme/tiny"), file)
    hub.refused = {}
    assert json.loads(hub.info("acme/tiny").stdout)["has_chat_template"]


def test_a_cache_that_another_tool_half_filled_is_completed_if_the_hub_answers(hub, tmp_path):
    hub.info("acme/tiny")
    next(tmp_path.rglob("snapshots/*/tokenizer_config.json")).unlink()
    offline = assert_warns(
        hub.info("acme/tiny", HF_HUB_OFFLINE="1"), "no tokenizer_config.json for"
    )
    assert not offline["has_chat_template"]
    hub.refused = {"tokenizer_config.json": NOT_FOUND}
    assert_warns(hub.info("acme/tiny"), "tokenizer_config.json", "HTTP 404")
    hub.requests, hub.refused = [], {}
    hub.moved = "b" * 40, ["config.json", "model.safetensors"]  # main has lost the file since
    assert json.loads(hub.info("acme/tiny").stdout)["has_chat_template"]
    assert all(COMMIT in path for path in hub.requests if "/resolve/" in path)


def test_a_mirror_that_lists_no_commits_completes_the_cache(hub, tmp_path):
    hub.info("acme/tiny")
    next(tmp_path.rglob("snapshots/*/tokenizer_config.json")).unlink()
    shutil.rmtree(next(tmp_path.rglob(".no_exist")))
    hub.lists_commits = False
    for variables in {}, {"HF_HUB_OFFLINE": "1"}:
        result = hub.info("acme/tiny", **variables)
        assert (result.stderr, json.loads(result.stdout)["has_chat_template"]) == ("", True)


@pytest.mark.parametrize("trouble", ["offline", "no network", LISTING, "generation_config.json"])
def test_a_cache_of_chosen_files_loads_and_says_what_it_lacks(hub, trouble):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    hub.download(["config.json", "*.safetensors", "tokenizer*"])
    hub.refused, variables, cause = {trouble: LIMITED}, {}, "We had to rate limit you"
    if trouble == "offline":
        variables, cause = {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"
    if trouble == "no network":
        hub.shutdown()
        hub.server_close()
        cause = "cannot be reached"
    info = assert_warns(hub.info("acme/tiny", **variables), "generation_config.json", cause)
    assert info["has_chat_template"]


@pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this client keeps no listing"
)
def test_a_whole_download_of_another_tool_needs_no_network(hub):
    hub.download()
    hub.requests.clear()
    result = hub.info("acme/tiny")
    assert (result.returncode, result.stderr, hub.requests) == (0, "", [])


def test_a_cache_without_weights_says_so(hub):
    hub.download(["*.json"])
    assert_fails(hub.info("acme/tiny", HF_HUB_OFFLINE="1"), "The cache has no model.safetensors")


def test_a_link_to_nothing_in_the_cache_is_fetched_again(hub, tmp_path):
    first = hub.info("acme/tiny")
    next(tmp_path.rglob("snapshots/*/tokenizer_config.json")).resolve().unlink()
    assert "tokenizer_config.json links to" in hub.info("acme/tiny", HF_HUB_OFFLINE="1").stderr
    assert hub.info("acme/tiny").stdout == first.stdout


def test_added_tokens_in_their_old_form_are_not_left_behind(hub):
    tokenizer = hub.folder / "tokenizer.json"
    Tokenizer.from_file(str(tokenizer)).model.save(str(hub.folder))
    tokenizer.unlink()
    (hub.folder / "added_tokens.json").write_text('{"<|turn|>": 2}')
    assert_fails(hub.info("acme/tiny"), "reads only from a tokenizer.json")


@pytest.mark.parametrize("request_for", [LISTING, "config.json"])
@pytest.mark.parametrize(
    ("status", "code", "words", "advice"),
    [
        (403, "", "Please enable access to public gated repositories", "token and its permissions"),
        (403, "GatedRepo", "Your request is awaiting a review", "Accept its terms"),
        (429, "", "We had to rate limit you", "Wait, or log in"),
    ],
)
def test_a_refusal_gives_the_hubs_own_cause(hub, request_for, status, code, words, advice):
    hub.refused = {request_for: (status, {"X-Error-Code": code, "X-Error-Message": words})}
    result = hub.info("acme/tiny")
    assert_fails(result, f"HTTP {status}: {words}")
    assert advice in result.stderr


def test_the_advice_for_a_cut_off_file_in_the_cache_works(hub, tmp_path):
    hub.info("acme/tiny")
    os.truncate(next(tmp_path.rglob("snapshots/*/model.safetensors")), 999)
    Path(re.search("Delete (.*), and", hub.info("acme/tiny").stderr)[1]).unlink()
    assert hub.info("acme/tiny").returncode == 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "novel"}, "'novel'"),
        ({"hidden_size": 2**22, "vocab_size": 2**24}, "memory"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_download(hub, changes, words):
    tiny.edit_json(hub.folder / "config.json", **changes)
    assert_fails(hub.info("acme/tiny"), words)
    assert not any("safetensors" in path for path in hub.requests)


def test_pytorch_weights_and_an_adapter_by_name(hub, llama_folder):
    weights = hub.folder / "model.safetensors"
    torch.save(load_file(weights), hub.folder / "pytorch_model.bin")
    weights.unlink()
    assert json.loads(hub.info("acme/tiny").stdout)["family"] == "llama"

    shutil.rmtree(hub.folder)
    model = peft.get_peft_model(oracle.load(llama_folder), peft.LoraConfig())
    model.save_pretrained(hub.folder)
    torch.save({"v_head.summary.bias": torch.ones(1)}, hub.folder / "pytorch_model.bin")  # TRL's
    fresh = {"HF_HOME": str(hub.folder.with_name("fresh"))}
    for arguments in ["acme/tiny"], [llama_folder, "--adapter", "acme/tiny"]:
        assert "acme--tiny" in json.loads(hub.info(*arguments, **fresh).stdout)["adapter"]
        fresh["HF_HUB_OFFLINE"] = "1"


def test_unknown_names(hub):
    assert_fails(hub.info("acme/other"), "here or in the cache, and the hub has no such model")
    assert_fails(hub.info("acme/tiny", "--revision", "v9"), "revision='v9'")


def test_no_network(hub):
    assert_fails(hub.info("acme/tiny", HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE")
    hub.shutdown()
    hub.server_close()
    assert_fails(hub.info("acme/tiny"), "cannot be reached")


def loads(hub, *sources, **variables):
    pairs = [source if isinstance(source, tuple) else (source, {}) for source in sources]
    result = hub.python(LOADS, json.dumps(pairs), **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines(), result.stderr


def downloads(hub):
    return {path.split("/", 5)[-1] for path in hub.requests if "/resolve/" in path}


@pytest.fixture
def gguf_hub(hub):
    """As many such repositories do, it keeps a config.json."""
    (hub.folder / "model.safetensors").rename(hub.folder.with_name("model.safetensors"))
    for name in "m-Q4_K_M", "m-UD-Q4_K_M", "m-UD-Q5_K_XL", "m-F16", "mmproj-Q4_K_M":
        gguf_tokenizers.write(hub.folder / f"{name}.gguf", {"general.name": name})
    gguf_tokenizers.write(hub.folder / "Q8_0/m-Q8_0.gguf", parts=2)
    return hub


def test_a_tag_downloads_its_files_alone_and_then_needs_no_network(gguf_hub):
    parts = [f"m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    names = {
        "acme/tiny:ud-q4_k_m": "m-UD-Q4_K_M.gguf",
        "hf.co/acme/tiny:Q4_K_M": "m-Q4_K_M.gguf",  # and not the one that is cached by now
        "https://huggingface.co/acme/tiny:latest": "m-Q4_K_M.gguf",
        "acme/tiny:Q5_K_XL": "m-UD-Q5_K_XL.gguf",
        "acme/tiny:Q8_0": parts[0],
        f"acme/tiny:Q8_0/{parts[0]}": parts[0],
    }
    pinned = "acme/tiny:Q8_0", {"revision": COMMIT, "tokenizer": "acme/tiny:m-Q4_K_M.gguf"}
    expected = [*names.values(), parts[0]], ""
    assert loads(gguf_hub, *names, pinned) == expected
    assert downloads(gguf_hub) == {*names.values(), *(f"Q8_0/{p}" for p in parts)} - {parts[0]}
    gguf_hub.requests.clear()
    assert loads(gguf_hub, *names, pinned) == expected
    assert gguf_hub.requests == []


def test_tags_that_cannot_be_had(gguf_hub):
    second = "Q8_0/m-Q8_0-00002-of-00002.gguf"
    gguf_hub.refused = {second: NOT_FOUND}
    moved = "acme/tiny:F16", {"revision": "v9"}
    (unknown, cut, old), _ = loads(gguf_hub, "acme/tiny:Q4_K", "acme/tiny:Q8_0", moved)
    assert unknown.endswith("It has F16, Q4_K_M, Q8_0, UD-Q4_K_M, UD-Q5_K_XL.")
    assert (second in cut, "revision='v9'" in old) == (True, True)
    assert "HF_HUB_OFFLINE" in loads(gguf_hub, "acme/tiny:Q8_0", HF_HUB_OFFLINE="1")[0][0]
    gguf_hub.refused = {}
    assert loads(gguf_hub, "acme/tiny:Q8_0")[0] == ["m-Q8_0-00001-of-00002.gguf"]


def test_a_bare_name_takes_q4_k_m_only_if_there_are_no_other_weights(gguf_hub, tmp_path):
    for variables in {}, {"HF_HUB_OFFLINE": "1"}:
        files, notice = loads(gguf_hub, "acme/tiny", "hf.co/acme/tiny", **variables)
        assert (files, "m-Q4_K_M.gguf is used" in notice) == (["m-Q4_K_M.gguf"] * 2, True)
    assert downloads(gguf_hub) == {"m-Q4_K_M.gguf"}
    (tmp_path / "model.safetensors").rename(gguf_hub.folder / "model.safetensors")
    files, _ = loads(gguf_hub, "acme/tiny:Q4_K_M", "acme/tiny", HF_HOME=str(tmp_path / "fresh"))
    assert files == ["m-Q4_K_M.gguf", "model.safetensors"]
