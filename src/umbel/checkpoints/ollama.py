"""Models in Ollama's store, which is only read. A manifest lists a model's layers by digest."""

import json
import os
import textwrap
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from umbel.checkpoints.files import Fields, parse_fields, parse_json, read_bytes, some
from umbel.errors import CheckpointError, warn

_USUAL_STORES = "~/.ollama/models", "/usr/share/ollama/.ollama/models"  # and the Linux service's
_TREES = "manifests-v2", "manifests"  # in the order that Ollama reads them
_DEFAULT_HOSTS = "registry.ollama.ai", "ollama.com"
_RUNNERS = "llamacpp", "ggml", "ollama"  # those whose weights are a GGUF file, best first
_LONGEST_TEXT = 2**24  # bytes. A link could lead to the weights.

_Digest = Annotated[str, Field(pattern="^(sha256[:-][0-9a-fA-F]{64})?$")]  # so it stays in blobs/


class _Blob(Fields):
    media_type: str = Field("", alias="mediaType")
    digest: _Digest = ""


class _OllamaManifest(Fields):
    config: _Blob | None = None
    layers: list[_Blob] | None = None
    # A list has a manifest for each runner. That may be no more than the digest of one.
    manifests: list["_OllamaManifest"] | None = None
    runner: str = ""
    digest: _Digest = ""


class _OllamaConfig(Fields):
    remote_host: str = ""
    renderer: str = ""  # a chat template in Ollama's code


class _Place(NamedTuple):
    store: Path
    manifest: Path


class OllamaModel:
    def __init__(self, name: str) -> None:
        self._name = name
        self._store, path = _find(name)
        self._manifest = self._with_gguf(_read_manifest(path))

    def weights(self) -> Path:
        """The GGUF file."""
        if files := self._layers("model"):
            if len(files) == 1:
                return files[0]
            raise CheckpointError(
                f"Ollama keeps {self._name} in {len(files)} parts, which Umbel finds only by their "
                "original names. Give the first of the files that it was made from."
            )
        if self._config().remote_host:
            raise _in_the_cloud(self._name)
        raise CheckpointError(
            f"Ollama's {self._name} has no GGUF file. Pull one of its tags that is not for MLX."
        )

    def report_differences(self) -> None:
        """Ollama runs the file together with what its Modelfile added."""
        if self._layers("adapter"):
            raise CheckpointError(
                f"Ollama's {self._name} has a GGUF adapter, which Umbel cannot apply. Load the "
                f"adapter's PEFT folder, or for the model without it, {self.weights()}."
            )
        left_out = []
        for path in self._layers("system"):
            left_out.append(f"its system prompt, {textwrap.shorten(_text(path), 200)!r}")
        if self._layers("messages"):
            left_out.append("its opening messages")
        for path in self._layers("params"):
            settings = json.dumps(parse_json(_text(path), path), ensure_ascii=False)
            left_out.append(f"its parameters, {textwrap.shorten(settings, 400)}")
        if self._layers("template") or self._layers("prompt") or self._config().renderer:
            left_out.append("its template (chats take the file's Jinja one, or chat_template)")
        if left_out:
            warn(f"Umbel runs Ollama's {self._name} without {'; '.join(left_out)}.")

    def _with_gguf(self, manifest: _OllamaManifest) -> _OllamaManifest:
        """Of a list, the entry with a GGUF file. Ollama pulls the weights of only one."""
        children = [c for r in _RUNNERS for c in manifest.manifests or () if c.runner.lower() == r]
        for child in children:
            if not child.layers and self._path(child.digest).is_file():
                child = _read_manifest(self._path(child.digest))
            weights = _digests(child, "model")
            if weights and self._path(weights[0]).is_file():
                return child
        return manifest

    def _config(self) -> _OllamaConfig:
        if not (layer := self._manifest.config) or not layer.digest:
            return _OllamaConfig()
        path = self._blob(layer.digest)
        return parse_fields(parse_json(_text(path), path), _OllamaConfig, path)

    def _layers(self, kind: str) -> list[Path]:
        return list(map(self._blob, _digests(self._manifest, kind)))

    def _blob(self, digest: str) -> Path:
        if not os.path.isfile(path := self._path(digest)):  # noqa: PTH113 - Path's own can raise
            raise CheckpointError(
                f"Ollama's {self._name} needs {path}, which is missing or out of your reach. "
                f"Run: ollama pull {self._name}"
            )
        return path

    def _path(self, digest: str) -> Path:
        return self._store / "blobs" / digest.replace(":", "-")


def _digests(manifest: _OllamaManifest, kind: str) -> list[str]:
    media_type = f"application/vnd.ollama.image.{kind}"
    return [layer.digest for layer in manifest.layers or () if layer.media_type == media_type]


def _find(name: str) -> _Place:
    """The name is looked up among those that are there, and never becomes a path."""
    given = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    places: dict[str, _Place] = {}
    stores = []
    for store in map(os.path.expanduser, [given] if given else _USUAL_STORES):
        try:
            places = _places_in(Path(store)) | places
            stores.append(store)
        except OSError as error:
            stores.append(f"{store} ({error.strerror})")
    wanted = _shortest(name.rpartition("://")[2])
    for known, place in places.items():
        if known.lower() == wanted.lower():
            return place
    if wanted.lower().endswith((":cloud", "-cloud")):
        raise _in_the_cloud(name)
    advice = "Pull it with Ollama, or set OLLAMA_MODELS to its store."
    others = f" It has {some(sorted(places), 40)}." if places else ""
    raise CheckpointError(f"Ollama has no {wanted!r} in {' or '.join(stores)}. {advice}{others}")


def _places_in(store: Path) -> dict[str, _Place]:
    """By the names that `ollama list` shows."""
    places: dict[str, _Place] = {}
    trees = {path.name for path in store.iterdir()}  # unlike glob, this says what is wrong
    for tree in filter(trees.__contains__, _TREES):
        for path in sorted((store / tree).glob("*/*/*/[!.]*")):
            host, namespace, model, tag = path.parts[-4:]
            name = _shortest(f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}")
            if path.is_file():
                places.setdefault(name, _Place(store, path))
    return places


def _shortest(name: str) -> str:
    """[host/][namespace/]model:tag, without the host and namespace that go without saying."""
    *scope, model = name.split("/")
    if len(scope) == 2 and scope[0].lower() in _DEFAULT_HOSTS:
        del scope[0]
    if [part.lower() for part in scope] == ["library"]:
        del scope[0]
    return "/".join([*scope, model if ":" in model else f"{model}:latest"])


def _in_the_cloud(name: str) -> CheckpointError:
    return CheckpointError(
        f"Ollama's {name} runs on a remote server, so its weights are not here. Pull a tag that "
        "runs locally."
    )


def _read_manifest(path: Path) -> _OllamaManifest:
    return parse_fields(parse_json(_text(path), path), _OllamaManifest, path)


def _text(path: Path) -> str:
    return read_bytes(path, _LONGEST_TEXT).decode(errors="replace")
