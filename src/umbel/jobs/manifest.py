"""The file beside an output that says which job it belongs to."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from umbel.errors import OptionError, warn
from umbel.jobs.durable import replacing
from umbel.jobs.lines import Tally

_VERSION = 2  # version 1 has other hashes, and nothing of _BUILD
_HASHED = {"input": "input", "model": "model", "tokenizer": "tokenizer or chat template"}
# These may change.
_BUILD = {
    "umbel": "Umbel",
    "instruction_set": "the instruction set",
    "kernels": "the kernels",
    "transformers": "transformers",
}


class Receipt(NamedTuple):
    """For a CSV file, which unlike Parquet cannot itself say whose it is."""

    sha256: str
    tally: Tally


class Manifest(NamedTuple):
    seed: int
    settings: dict[str, Any]  # all else that the output depends on
    version: int = _VERSION
    receipt: Receipt | None = None

    def difference(self, seed: int | None, settings: dict[str, Any]) -> str | None:
        """Why a job is not this one. It may give only some settings, and no seed."""
        theirs: dict[str, Any] = self.settings | {"seed": self.seed}
        for name, value in (settings | ({} if seed is None else {"seed": seed})).items():
            pairs = [(name, theirs.get(name), value)]
            if name == "options":
                old, new = theirs[name], settings[name]
                pairs = [(option, old.get(option), new.get(option)) for option in old | new]
            for what, was, now in pairs:
                if what in _BUILD or json.dumps(was) == json.dumps(now):  # a schema's order counts
                    continue
                if what in _HASHED:
                    return f"a different {_HASHED[what]}"
                return f"a different {what} ({_shown(was)}, not {_shown(now)})"
        return None

    def warn_of_another_build(self, settings: dict[str, Any]) -> None:
        changes = " and ".join(
            f"{what} {self.settings[name]} (now {settings[name]})"
            for name, what in _BUILD.items()
            if self.settings.get(name) not in (None, settings.get(name))
        )
        if self.version == 1 and self.settings.get("tokenizer") != settings["tokenizer"]:
            warn(
                "The remaining rows may differ from the first: it began with an older Umbel, which "
                "started or ended this model's texts wrongly. To have them alike, delete the "
                "output and start again."
            )
        elif self.version == 1:
            warn(
                "The remaining rows may differ from an unbroken run's: it began with an older "
                "Umbel, which did not record its instruction set "
                f"(now {settings['instruction_set']})."
            )
        elif changes:
            warn(f"The remaining rows may differ from an unbroken run's: it began with {changes}.")

    def dump(self) -> str:
        document = {"umbel_batch": self.version, "seed": self.seed, "settings": self.settings}
        if self.receipt:
            document["table"] = self.receipt._asdict()
        return json.dumps(document, indent=1) + "\n"

    def write(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self.dump().encode())


def read_manifest(path: Path) -> Manifest | None:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"umbel_batch": int(version)} if version not in (1, _VERSION):
            raise OptionError(
                f"{path} is from another version of Umbel. Finish the job with that, or start "
                "again with --overwrite."
            )
        case {"umbel_batch": int(), "seed": int(seed), "settings": {"options": dict()} as settings}:
            return Manifest(seed, dict(settings), document["umbel_batch"], _receipt(document))
    raise OptionError(
        f"{path} is damaged or is not a job's record. Choose another output, or give --overwrite."
    )


def _receipt(document: dict[str, Any]) -> Receipt | None:
    match document.get("table"):
        case {"sha256": str(digest), "tally": [int(), int(), str() | None, int()] as tally}:
            return Receipt(digest, Tally(*tally))
    return None


def _shown(value: Any) -> str:
    text = "the default" if value is None else json.dumps(value, ensure_ascii=False)
    return text[:60] + "..." * (len(text) > 60)
