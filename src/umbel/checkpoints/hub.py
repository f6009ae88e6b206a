"""Models on the Hugging Face hub. One that is already in the cache needs no network."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub  # its attributes load on first use
from huggingface_hub import constants

from umbel.errors import CheckpointError

_TIMEOUT_SECONDS = 10


class HubRepository:
    """A snapshot is a folder of the hub's cache, named after its commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision
        self._listings: dict[str | None, list[str]] = {}  # by revision

    def cached_snapshot(self, file: str) -> Path | None:
        # The usual case, by the cache's documented layout: the client's import takes 0.2 seconds.
        with suppress(OSError, ValueError):
            model = Path(constants.HF_HUB_CACHE, "models--" + self._name.replace("/", "--"))
            commit = (model / "refs" / (self._revision or "main")).read_text()
            if "--" not in self._name and (model / "snapshots" / commit / file).is_file():
                return model / "snapshots" / commit
        with self._explained():
            path = hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        return Path(path).parent if isinstance(path, str) else None

    def latest_snapshot(self, *choices: str) -> Path:
        """Download one of these files, which settles the commit that the others come from."""
        snapshot = self._download(self._first(choices, self._revision), self._revision).parent
        self._listings[snapshot.name] = self._listings[self._revision]
        return snapshot

    def fetch(self, snapshot: Path, *choices: str) -> str:
        """The first of these files that the model has."""
        file = self._first(choices, snapshot.name)
        if not (snapshot / file).is_file():
            self._download(file, snapshot.name)
        return file

    def fetch_optional(self, snapshot: Path, files: Sequence[str]) -> None:
        """Fetch those that exist. The others are noted in the cache, as the hub's client does."""
        absent = snapshot.parents[1] / ".no_exist" / snapshot.name
        unknown = [f for f in files if not ((snapshot / f).is_file() or (absent / f).is_file())]
        try:
            listing = self._listing(snapshot.name) if unknown else []
        except CheckpointError:
            return  # offline, what is in the cache has to do
        for file in filter(listing.__contains__, unknown):
            self.fetch(snapshot, file)
        for file in set(unknown) - set(listing):
            with suppress(OSError):  # a read-only cache
                absent.mkdir(parents=True, exist_ok=True)
                (absent / file).touch()

    def _listing(self, revision: str | None) -> list[str]:
        from huggingface_hub import errors

        if revision not in self._listings and revision != self._revision:
            with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves a listing
                tree = hub.get_cached_repo_tree(self._name, revision=revision)
                self._listings[revision] = [entry.path for entry in tree]
        if revision not in self._listings:
            with self._explained():
                # Not list_repo_files, which retries for 20 seconds when there is no network.
                info = hub.model_info(self._name, revision=revision, timeout=_TIMEOUT_SECONDS)
            self._listings[revision] = [sibling.rfilename for sibling in info.siblings or ()]
        return self._listings[revision]

    def _first(self, choices: Sequence[str], revision: str | None) -> str:
        for file in choices:
            if file in self._listing(revision):
                return file
        raise CheckpointError(
            f"The hub model {self._name} has no {' or '.join(choices)}. If it keeps its files "
            "under other names, download them and give their path."
        )

    def _download(self, file: str, revision: str | None) -> Path:
        with self._explained(file):
            return Path(hub.hf_hub_download(self._name, file, revision=revision))

    @contextmanager
    def _explained(self, file: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            raise CheckpointError(self._explain(error, file)) from error

    def _explain(self, error: BaseException, file: str | None) -> str:
        from huggingface_hub import errors

        name = self._name
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.HFValidationError):
            return f"{name!r} is not a folder, a file or a hub name such as openai-community/gpt2."
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms on the hub, then run: hf auth login"
        if status and file:
            return f"The hub would not send {file} of {name} (HTTP {status}). Try again later."
        if status == 404 and self._revision:
            return f"The hub has no {name} with revision={self._revision!r}. Check both names."
        if status in (401, 403, 404):
            return (
                f"{name} is not a folder here, and the hub has no such model for you (HTTP "
                f"{status}). Check the name; for a private model, run: hf auth login"
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{name} is not a folder or in the cache, and HF_HUB_OFFLINE forbids a download."
        if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
            return f"Cannot store {name} ({error}). Make room, or point HF_HOME elsewhere."
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or repr(error)
        return (
            f"{name} is not a folder or in the cache, and the hub cannot be reached ({cause}). "
            "Check the network, or give the path of a local folder."
        )
