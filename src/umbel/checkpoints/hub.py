"""Models on the Hugging Face hub. One that is already in the cache needs no network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub  # its attributes load on first use
from huggingface_hub import constants

from umbel.errors import CheckpointError

_TIMEOUT_SECONDS = 10


class HubRepository:
    """A snapshot is a folder of the hub's cache, named after its commit.

    A `lack` says what a request is for, and starts the message if it fails.
    """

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
        with self._explained(f"{self._name} is not a folder here"):
            path = hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        return Path(path).parent if isinstance(path, str) else None

    def latest_snapshot(self, choices: Sequence[str], lack: str) -> Path:
        """Download one of these files, which settles the commit that the others come from."""
        listing = self._listing(self._revision, lack)
        snapshot = self._download(self._first(choices, listing), self._revision).parent
        self._listings[snapshot.name] = listing
        return snapshot

    def fetch(self, snapshot: Path, *choices: str) -> str:
        """The first of these files that the model has. `snapshot` is the latest."""
        file = self._first(choices, self._listings[snapshot.name])
        if not (snapshot / file).is_file():
            self._download(file, snapshot.name)
        return file

    def fetch_optional(self, snapshot: Path, files: Sequence[str]) -> None:
        """Fetch those that exist. The others are noted in the cache, as the hub's client does."""
        absent = snapshot.parents[1] / ".no_exist" / snapshot.name
        wanted = [f for f in files if not ((snapshot / f).is_file() or (absent / f).is_file())]
        if wanted and (known := self._cached_listing(snapshot.name)):
            wanted = _listed(wanted, known, absent)
        if wanted:
            # The hub is asked even so. With no network that fails at once, and a download does not.
            lack = f"The cache has no {' or '.join(wanted)} for {self._name}"
            for file in _listed(wanted, self._listing(snapshot.name, lack), absent):
                self._download(file, snapshot.name)

    def _cached_listing(self, commit: str) -> list[str]:
        """The one that `hf download` leaves, or none."""
        from huggingface_hub import errors

        if hasattr(hub, "get_cached_repo_tree"):  # older clients keep no listing
            with suppress(errors.CachedRepoTreeNotFoundError):
                return [file.path for file in hub.get_cached_repo_tree(self._name, revision=commit)]
        return []

    def _listing(self, revision: str | None, lack: str) -> list[str]:
        if revision not in self._listings:
            with self._explained(lack):
                # Not list_repo_files, which retries for 20 seconds when there is no network.
                info = hub.model_info(self._name, revision=revision, timeout=_TIMEOUT_SECONDS)
            self._listings[revision] = [sibling.rfilename for sibling in info.siblings or ()]
        return self._listings[revision]

    def _first(self, choices: Sequence[str], listing: Sequence[str]) -> str:
        for file in choices:
            if file in listing:
                return file
        raise CheckpointError(
            f"The hub model {self._name} has no {' or '.join(choices)}. If it keeps its files "
            "under other names, download them and give their path."
        )

    def _download(self, file: str, revision: str | None) -> Path:
        with self._explained(f"The cache has no {file} for {self._name}"):
            return Path(hub.hf_hub_download(self._name, file, revision=revision))

    @contextmanager
    def _explained(self, lack: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            from umbel.checkpoints.hub_failures import explain  # only a failure pays for the import

            raise CheckpointError(explain(error, self._name, self._revision, lack)) from error


def _listed(files: Sequence[str], listing: Sequence[str], absent: Path) -> list[str]:
    """Each of the others gets a mark in the folder `absent`."""
    for file in set(files) - set(listing):
        with suppress(OSError):  # a read-only cache
            absent.mkdir(parents=True, exist_ok=True)
            (absent / file).touch()
    return [file for file in files if file in listing]
