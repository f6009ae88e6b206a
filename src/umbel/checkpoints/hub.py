"""Models on the Hugging Face hub. One that is already in the cache needs no network."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub  # its attributes load on first use
from huggingface_hub import constants

from umbel.checkpoints.hub_tags import DEFAULT_TAG, DYNAMIC, choose, matching, models_among
from umbel.checkpoints.weight_files import ADAPTER_WEIGHTS, HUB_WEIGHTS
from umbel.errors import CheckpointError

_TIMEOUT_SECONDS = 10
_OTHER_WEIGHTS = (*HUB_WEIGHTS, *ADAPTER_WEIGHTS)  # than GGUF files


class HubRepository:
    """A snapshot is a folder of the hub's cache, named after its commit.

    A `lack` says what a request is for, and starts the message if it fails.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision
        self._listings: dict[str | None, list[str]] = {}  # by revision

    def cached_snapshot(self, file: str) -> Path | None:
        if (snapshot := self._revisions_folder()) and (snapshot / file).is_file():
            return snapshot
        with self._explained(f"{self._name} is not a folder here"):
            path = hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        return Path(path).parent if isinstance(path, str) else None

    def gguf(self, tag: str) -> Path:
        """The file for a tag, or the first of its parts. They are all beside it."""
        if cached := self._cached_gguf(tag):
            return cached
        lack = f"{self._name}:{tag} is not a file here or in the cache"
        listing = self._listing(self._revision, lack)
        models = models_among(listing)
        parts = models[choose(models, tag, self._name)]
        for part in parts:
            if part not in listing:
                raise CheckpointError(f"The hub model {self._name} lacks {part}. Use another tag.")
        snapshot = self.latest_snapshot(parts[:1], lack)
        for part in parts[1:]:
            self.fetch(snapshot, part)
        # So that the cache alone gives the same answers next time.
        unknown = [] if matching(models, tag) else [_mark(tag)]
        _listed([*_OTHER_WEIGHTS, *unknown], listing, _absent(snapshot))
        return snapshot / parts[0]

    def is_known_as_gguf(self) -> bool:
        """Whether the cache has its usual GGUF file, and knows that it has no other weights."""
        snapshot = self._revisions_folder()
        lacks_weights = snapshot and all((_absent(snapshot) / f).is_file() for f in _OTHER_WEIGHTS)
        return bool(lacks_weights and self._cached_gguf(DEFAULT_TAG))

    def has_only_gguf(self, lack: str) -> bool:
        """Such a repository may still have a config.json."""
        listing = self._listing(self._revision, lack)
        return set(_OTHER_WEIGHTS).isdisjoint(listing) and bool(models_among(listing))

    def latest_snapshot(self, choices: Sequence[str], lack: str) -> Path:
        """Download one of these files, which settles the commit that the others come from."""
        listing = self._listing(self._revision, lack)
        file = self._first(choices, listing)
        snapshot = self._download(file, self._revision).parents[file.count("/")]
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
        absent = _absent(snapshot)
        wanted = [f for f in files if not ((snapshot / f).is_file() or (absent / f).is_file())]
        if wanted and (known := self._cached_listing(snapshot.name)):
            wanted = _listed(wanted, known, absent)
        if wanted:
            # The hub is asked even so. With no network that fails at once, and a download does not.
            lack = f"The cache has no {' or '.join(wanted)} for {self._name}"
            for file in _listed(wanted, self._commits_listing(snapshot.name, lack), absent):
                self._download(file, snapshot.name)

    def _revisions_folder(self) -> Path | None:
        """By the cache's documented layout, since the client's import takes 0.2 seconds."""
        model = Path(constants.HF_HUB_CACHE, "models--" + self._name.replace("/", "--"))
        commit = self._revision or "main"
        with suppress(OSError, ValueError):
            if not re.fullmatch("[0-9a-f]{40}", commit):
                commit = (model / "refs" / commit).read_text()
            if "--" not in self._name and (model / "snapshots" / commit).is_dir():
                return model / "snapshots" / commit
        return None

    def _cached_gguf(self, tag: str) -> Path | None:
        if (snapshot := self._revisions_folder()) is None:
            return None
        files = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}
        models = models_among(files)
        found = matching(models, tag)
        if not found and (dynamic := matching(models, DYNAMIC + tag)):
            found = dynamic if (_absent(snapshot) / _mark(tag)).is_file() else []
        is_whole = len(found) == 1 and files.issuperset(models[found[0]])
        return snapshot / models[found[0]][0] if is_whole else None

    def _cached_listing(self, commit: str) -> list[str]:
        """The one that `hf download` leaves, or none."""
        from huggingface_hub import errors

        if hasattr(hub, "get_cached_repo_tree"):  # older clients keep no listing
            with suppress(errors.CachedRepoTreeNotFoundError):
                return [file.path for file in hub.get_cached_repo_tree(self._name, revision=commit)]
        return []

    def _commits_listing(self, commit: str, lack: str) -> list[str]:
        # The branch comes first, since a mirror may not answer for the commit that it gave for one.
        if commit not in self._listings:
            self._listing(self._revision, lack)
        return self._listing(commit, lack)

    def _listing(self, revision: str | None, lack: str) -> list[str]:
        if revision not in self._listings:
            with self._explained(lack):
                # Not list_repo_files, which retries for 20 seconds when there is no network.
                info = hub.model_info(
                    self._name, revision=revision or "main", timeout=_TIMEOUT_SECONDS
                )
            files = [sibling.rfilename for sibling in info.siblings or ()]
            self._listings[revision] = self._listings[info.sha or revision] = files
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


def _absent(snapshot: Path) -> Path:
    """Where the hub's client notes the files that a commit does not have."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name


def _mark(tag: str) -> str:
    """What stands for a tag that no file has."""
    return tag.upper().replace("/", "--") + ".gguf"


def _listed(files: Sequence[str], listing: Sequence[str], absent: Path) -> list[str]:
    """Each of the others gets a mark in the folder `absent`."""
    for file in set(files) - set(listing):
        with suppress(OSError):  # a read-only cache
            absent.mkdir(parents=True, exist_ok=True)
            (absent / file).touch()
    return [file for file in files if file in listing]
