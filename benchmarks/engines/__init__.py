"""A module for each engine. Each is imported only by a worker, in that engine's environment."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, TypeAlias

from benchmarks.workloads import Prompts, Workload

# By the name in flags and results, which is also the module's but for the dot.
TITLES = {
    "umbel": "Umbel",
    "llama.cpp": "llama.cpp",
    "openvino": "OpenVINO GenAI",
    "ctranslate2": "CTranslate2",
    "transformers": "transformers",
}
# Those whose versions are recorded.
PACKAGES = {
    "umbel": ["umbel"],
    "umbel_release": ["umbel"],
    "umbel_patch": ["umbel", "transformers", "torch"],
    "umbel_torch": ["umbel", "torch"],
    "llama.cpp": ["llama-cpp-python"],
    "openvino": ["openvino-genai"],
    "ctranslate2": ["ctranslate2"],
    "transformers": ["transformers", "torch"],
}
# As dtypes of Umbel, these open the file that llama.cpp made.
GGUF, GGUF_IN_FLOAT32 = "Q4_K_M", "Q4_K_M in float32"

Run: TypeAlias = Callable[[Prompts], list[int]]  # returns the length of each completion


class Contender(NamedTuple):
    """An engine in one configuration."""

    engine: str
    dtype: str  # in the engine's own spelling
    variant: str = ""  # OpenVINO's pipeline, Umbel's instruction set, or PyTorch's device

    def __str__(self) -> str:
        return " ".join(filter(None, self))


class Engine(Hashable, Protocol):
    def __init__(self, source: str, contender: Contender, threads: int) -> None: ...

    def prepare(self, workload: Workload) -> Run:
        """Do what a server would do once, ahead of its requests. Only the result is timed,
        and it is valid until the next call.
        """
