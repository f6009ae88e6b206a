"""The machine's read bandwidth and arithmetic peaks."""

import json
import os
from typing import Any

from benchmarks import install
from benchmarks.driver import Bench
from benchmarks.markdown import figure, table


def measure(bench: Bench) -> dict[str, float]:
    install.HOME.mkdir(exist_ok=True)
    source, program = install.ROOT / "benchmarks/limits.c", install.HOME / "limits"
    flags = "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
    install.run(os.environ.get("CC", "cc"), *flags, source, "-o", program)
    return json.loads(install.run(program, str(bench.flags.threads)))


def peak(limits: dict[str, float], dtype: str) -> float:
    """Operations a second on weights of a dtype, which can always be widened to float32."""
    whole = "int8", "amx_int8"
    ways = {"bfloat16": ("bfloat16", "int16", "amx_bfloat16"), "int8": whole, "int4": whole}
    return max(limits.get(way, 0) for way in ("float32", *ways.get(dtype, ())))


def render(limits: dict[str, float], _: dict[str, Any]) -> dict[str, str]:
    columns = {
        "bandwidth": ("Memory read", "{:.1f} GB/s"),
        "float32": ("float32 multiply-add", "{:.0f} GFLOP/s"),
        "bfloat16": ("bfloat16 dot product", "{:.0f} GFLOP/s"),
        "int16": ("int16 dot product", "{:.0f} GOP/s"),
        "int8": ("int8 dot product", "{:.0f} GOP/s"),
        "amx_bfloat16": ("AMX bfloat16", "{:.0f} GFLOP/s"),
        "amx_int8": ("AMX int8", "{:.0f} GOP/s"),
    }
    billions = {name: rate / 1e9 for name, rate in limits.items()}
    cells = [figure(billions.get(name), unit, "n/a") for name, (_, unit) in columns.items()]
    return {"limits": table([title for title, _ in columns.values()], [cells])}
