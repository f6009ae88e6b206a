"""What four adapters in one batch cost, against the same batch on the base alone."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks import provenance
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.workloads import SMALL, Prompts, Workload

if TYPE_CHECKING:
    from benchmarks.engines.umbel import Engine as Umbel
    from umbel import ModelInfo

_NAMES, _RANK = "abcd", 16
_WORKLOADS = Workload((32,) * 4, 48), Workload((32,) * 16, 24)


def measure(bench: Bench) -> dict[str, Any]:
    rows = []
    for dtype in bench.flags.dtypes or ["bfloat16", "int8"]:
        with bench.start(Contender("umbel", dtype), SMALL) as worker:
            size = worker.call(_load)
            for workload in _WORKLOADS:
                log(f"{workload.describe()}, {dtype}")
                worker.call(_seconds, bench.prompts(workload.shortened()), 2, _NAMES)
                runs = [
                    [
                        worker.call(_seconds, bench.prompts(workload), workload.new_tokens, names)
                        for names in ([None], _NAMES)
                    ]
                    for _ in range(bench.flags.runs or 3)
                ]
                base, mixed = sum(workload.output_lengths) / np.median(runs, axis=0)
                facts = {"dtype": dtype, "prompts": workload.rows, "bytes": size}
                rows.append(facts | {"base": float(base), "mixed": float(mixed)})
    return {"machine": provenance.machine(bench.flags.threads), "rows": rows}


def _load(engine: "Umbel") -> int:
    """Returns the bytes of one."""
    for seed, name in enumerate(_NAMES):
        with TemporaryDirectory() as folder:
            _write(Path(folder), engine.lm.info, seed)
            loaded = engine.lm.load_adapter(folder, name)
    return loaded.weight_bytes


def _write(folder: Path, model: "ModelInfo", seed: int) -> None:
    """Random factors for all seven matrices of each layer, as PEFT's "all-linear" has."""
    width, inner, keys = model.width, model.feed_forward_width, model.kv_heads * model.head_size
    shapes = {
        **{f"self_attn.{x}_proj": (width, width) for x in "qo"},
        **{f"self_attn.{x}_proj": (keys, width) for x in "kv"},
        **{f"mlp.{x}_proj": (inner, width) for x in ("gate", "up")},
        "mlp.down_proj": (width, inner),
    }
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(model.layers):
        for name, (outputs, inputs) in shapes.items():
            for factor, shape in ("A", (_RANK, inputs)), ("B", (outputs, _RANK)):
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"
                tensors[key] = rng.standard_normal(shape, np.float32) / 50
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK}))


def _seconds(engine: "Umbel", prompts: Prompts, tokens: int, names: Any) -> float:
    """The prompts take the adapters in turn."""
    own = [{"adapter": names[index % len(names)]} for index in range(len(prompts))]
    start = time.perf_counter()
    made = engine.lm.generate(
        prompts, per_prompt=own, max_tokens=tokens, ignore_eos=True, speculate=0
    )
    seconds = time.perf_counter() - start
    if any(each.cached_tokens or len(each.completions[0].tokens) != tokens for each in made):
        raise RuntimeError("the cache did part of the work, or a completion ended early")
    return seconds


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [
        [
            row["dtype"],
            row["prompts"],
            f"{row['bytes'] / 1e6:.1f} MB",
            *(f"{row[key]:.0f}" for key in ("base", "mixed")),
            f"**{row['mixed'] / row['base']:.0%}**",
            "at least 80%",
        ]
        for row in data["rows"]
    ]
    header = ["Weights", "Prompts", "An adapter", "Base", "Four adapters", "Kept", "Target"]
    return {"adapters": f"{table(header, rows)}\n\n{provenance.describe(data['machine'])}"}
