"""Who races whom."""

from benchmarks.engines import GGUF, Contender
from benchmarks.provenance import cpu_features
from benchmarks.workloads import T5, USEFUL, Workload

_HAS_BFLOAT16 = any("bf16" in feature for feature in cpu_features())

# For each of Umbel's dtypes, the peers' of the same width, the likely fastest first. Float32 may
# race 16 bits, since it can be the faster on a CPU without instructions for them.
_PEER_DTYPES = {
    "float32": {"ctranslate2": ["float32"], "transformers": ["float32"]},
    "bfloat16": {
        "openvino": ["fp16"],
        "llama.cpp": ["f16", "bf16"],
        "ctranslate2": ["float32"],
        "transformers": ["bfloat16"] if _HAS_BFLOAT16 else ["float32", "bfloat16"],
    },
    "int8": {"openvino": ["int8"], "llama.cpp": ["Q8_0"], "ctranslate2": ["int8"]},
    "int4": {"llama.cpp": ["Q4_0"], "openvino": ["int4"]},
    GGUF: {"llama.cpp": [GGUF]},
}
DTYPES = tuple(_PEER_DTYPES)


def obstacle(engine: str, workload: Workload, dtype: str) -> str | None:
    """Why an engine cannot take part."""
    if engine == "llama.cpp" and workload.width > 1:
        return "it has no beam search"
    if engine == "openvino" and workload.model == T5:
        return "it has no pipeline for encoder-decoder text models"
    if engine in ("ctranslate2", "transformers") and workload.model == USEFUL:
        return "it is far behind on the small model, and would take minutes"
    if engine != "umbel" and engine not in _PEER_DTYPES[dtype]:
        return f"it has no counterpart of {dtype}"
    return None


def contenders(workload: Workload, dtype: str, engines: list[str]) -> list[Contender]:
    """Every configuration of these engines that might be its fastest."""
    return [
        Contender(engine, own, variant)
        for engine, dtypes in ({"umbel": [dtype]} | _PEER_DTYPES[dtype]).items()
        if engine in engines and not obstacle(engine, workload, dtype)
        for own in dtypes
        for variant in (_pipelines(workload) if engine == "openvino" else [""])
    ]


def _pipelines(workload: Workload) -> list[str]:
    # The stateful pipeline pads a batch, and cannot share a prompt among samples.
    return ["sdpa", "continuous"] if workload.rows == workload.width else ["continuous"]
