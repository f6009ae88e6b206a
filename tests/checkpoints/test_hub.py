"""Loading by name, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle, tiny


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        name = path.rpartition("/")[2]
        if path in ("/api/models/acme/tiny", f"/api/models/acme/tiny/revision/{'a' * 40}"):
            files = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            self.reply(200, json.dumps({"id": "acme/tiny", "siblings": files}).encode())
        elif path.startswith("/acme/tiny/resolve/") and name not in hub.refused:
            self.reply(200, (hub.folder / name).read_bytes())
        else:
            self.reply(404, b"{}")

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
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
        server.requests, server.refused = [], set()

        def info(*arguments, **variables):
            address = f"http://127.0.0.1:{server.server_port}"
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
            settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), **variables}
            command = [sys.executable, "-m", "umbel", "info", "--json", "-m", *arguments]
            return subprocess.run(command, env=inherited | settings, capture_output=True, text=True)

        server.info = info
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def assert_fails(result, words):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert words in line


def test_a_model_downloads_once_and_then_needs_no_network(hub):
    first = hub.info("acme/tiny")
    assert json.loads(first.stdout)["has_chat_template"]
    assert not any("onnx" in path for path in hub.requests)
    assert f"/acme/tiny/resolve/{'a' * 40}/model.safetensors" in hub.requests
    hub.requests.clear()
    assert hub.info("acme/tiny").stdout == first.stdout
    assert hub.requests == []


@pytest.mark.parametrize("file", ["tokenizer_config.json", "model.safetensors"])
def test_an_interrupted_download_is_finished_next_time(hub, file):
    hub.refused = {file}
    assert_fails(hub.info("acme/tiny"), file)
    hub.refused = set()
    assert json.loads(hub.info("acme/tiny").stdout)["has_chat_template"]


def test_a_cache_that_another_tool_half_filled_is_completed_if_the_hub_answers(hub, tmp_path):
    hub.info("acme/tiny")
    next(tmp_path.rglob("snapshots/*/tokenizer_config.json")).unlink()
    assert not json.loads(hub.info("acme/tiny", HF_HUB_OFFLINE="1").stdout)["has_chat_template"]
    hub.refused = {"tokenizer_config.json"}
    assert_fails(hub.info("acme/tiny"), "tokenizer_config.json")
    hub.refused, hub.requests = set(), []
    assert json.loads(hub.info("acme/tiny").stdout)["has_chat_template"]
    assert all("a" * 40 in path for path in hub.requests if "acme" in path)  # main may move


def test_the_advice_for_a_cut_off_file_in_the_cache_works(hub, tmp_path):
    hub.info("acme/tiny")
    os.truncate(next(tmp_path.rglob("snapshots/*/model.safetensors")), 999)
    Path(re.search("Delete (.*), and", hub.info("acme/tiny").stderr)[1]).unlink()
    assert hub.info("acme/tiny").returncode == 0


def test_an_unsupported_model_is_refused_before_its_weights_download(hub):
    tiny.edit_json(hub.folder / "config.json", model_type="mamba")
    assert_fails(hub.info("acme/tiny"), "'mamba'")
    assert not any("safetensors" in path for path in hub.requests)


def test_pytorch_weights_and_an_adapter_by_name(hub, llama_folder):
    weights = hub.folder / "model.safetensors"
    torch.save(load_file(weights), hub.folder / "pytorch_model.bin")
    weights.unlink()
    assert json.loads(hub.info("acme/tiny").stdout)["family"] == "llama"

    shutil.rmtree(hub.folder)
    model = peft.get_peft_model(oracle.load(llama_folder), peft.LoraConfig())
    model.save_pretrained(hub.folder)
    fresh = {"HF_HOME": str(hub.folder.with_name("fresh"))}
    for arguments in ["acme/tiny"], [llama_folder, "--adapter", "acme/tiny"]:
        assert "acme--tiny" in json.loads(hub.info(*arguments, **fresh).stdout)["adapter"]
        fresh["HF_HUB_OFFLINE"] = "1"


def test_unknown_names(hub):
    assert_fails(hub.info("acme/other"), "acme/other is not a folder here, and the hub has no such")
    assert_fails(hub.info("acme/tiny", "--revision", "v9"), "revision='v9'")


def test_no_network(hub):
    assert_fails(hub.info("acme/tiny", HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE")
    hub.shutdown()
    hub.server_close()
    assert_fails(hub.info("acme/tiny"), "cannot be reached")
