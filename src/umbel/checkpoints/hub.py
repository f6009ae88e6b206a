"""Models on the Hugging Face hub. One that is already in the cache needs no network."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub  # its attributes load on first use
from huggingface_hub import errors

from umbel.errors import CheckpointError

_TIMEOUT_SECONDS = 30


class HubRepository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision
        self._listing: list[str] | None = None

    def cached_folder(self, file: str) -> Path | None:
        """The snapshot in the cache, if it has `file`."""
        with self._explained():
            path = hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        return Path(path).parent if isinstance(path, str) else None

    def has(self, file: str) -> bool:
        if self._listing is None:
            with self._explained():
                # Not list_repo_files, which retries for 20 seconds when there is no network.
                info = hub.model_info(self._name, revision=self._revision, timeout=_TIMEOUT_SECONDS)
            self._listing = [sibling.rfilename for sibling in info.siblings or ()]
        return file in self._listing

    def download(self, file: str, *, after: Sequence[str] = ()) -> Path:
        """Download those of `after` that exist, then `file`. Returns the snapshot's folder.

        The order lets a cached `file` vouch for the others, even after an interrupted download.
        """
        if not self.has(file):
            raise CheckpointError(
                f"The hub model {self._name} has no {file}. Umbel needs config.json, "
                "tokenizer.json and safetensors weights."
            )
        for name in [*filter(self.has, after), file]:
            with self._explained():
                path = hub.hf_hub_download(self._name, name, revision=self._revision)
        return Path(path).parent

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            raise CheckpointError(self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        name = self._name
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.HFValidationError):
            return f"{name!r} is not a folder, a file or a hub name such as openai-community/gpt2."
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms on the hub, then run: hf auth login"
        if status == 404 and self._revision:
            return f"The hub has no {name} with revision={self._revision!r}. Check both names."
        if status in (401, 403, 404):
            return (
                f"{name} is not a folder here, and the hub has no such model for you (HTTP "
                f"{status}). Check the name; for a private model, run: hf auth login"
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{name} is not in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
        if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
            return f"Cannot store {name} ({error}). Make room, or point HF_HOME elsewhere."
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or repr(error)
        return (
            f"{name} is not a folder or in the cache, and the hub cannot be reached ({cause}). "
            "Check the network, or give the path of a local folder."
        )
