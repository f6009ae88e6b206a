"""What `umbel serve` can be told, and the limits that it always keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_JSON_DEPTH = 64
MAX_PROMPTS = 1024
MAX_MESSAGES = 4096
MAX_TEXT_LENGTH = 2**20  # characters of one prompt; tokenising takes some 200 bytes for each
MAX_BRANCHES = 256  # n, best_of or width
MAX_SEQUENCES = 4096  # prompts times branches
MAX_TOKENS = 2**20  # only a sliding context can get there
MAX_ALTERNATIVES = 64
MAX_ECHOED = 2**23  # characters or ids of prompts, times n, times the entries for each
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_CONSTRAINT_LENGTH = 2**17  # characters, as JSON
MAX_REGEX_LENGTH = 2**14  # compiling one can take quadratic time


@dataclass(frozen=True)
class ServerConfig:
    name: str | None = None  # of the model in answers; unset, its source
    api_key: str | None = field(default=None, repr=False)
    allow_host: Sequence[str] = ()
    allow_origin: Sequence[str] = ()
    max_body: int = 4 * 2**20
    max_queue: int = 512
    client_timeout: float = 30
    shutdown_timeout: float = 30
