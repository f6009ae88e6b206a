"""What `umbel serve` can be told."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServerConfig:
    name: str | None = None  # of the model in answers; unset, its source
    api_key: str | None = field(default=None, repr=False)
    allow_host: Sequence[str] = ()
    allow_origin: Sequence[str] = ()
    max_body: int = 4 * 2**20
    max_queue: int = 512
    client_timeout: float = 30
    compile_timeout: float = 5
    stall_timeout: float = 60
    shutdown_timeout: float = 30
