"""Where figures come from: the machine and the commit."""

import os
import platform
import re
from pathlib import Path
from typing import Any

from benchmarks import install

# What decides an engine's choice of kernels, as Linux spells it on x86-64 and on Arm.
_FEATURES = "avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_tile", "asimddp", "bf16", "i8mm"
_MEASURED = "src", "csrc", "CMakeLists.txt", "benchmarks", ":!benchmarks/results.json"


def machine(threads: int) -> dict[str, Any]:
    fields = _cpu_fields()
    cpu = fields.get("model name", platform.machine())
    if "cpu family" in fields:  # a virtual machine's name for its CPU may hide the generation
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    return {
        "cpu": cpu,
        "features": cpu_features(),
        "cores": os.cpu_count(),
        "threads": threads,
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe(machine: dict[str, Any]) -> str:
    features = f" with {', '.join(machine['features'])}" if machine["features"] else ""
    return (
        f"Measured on {machine['cpu']}{features}: {machine['threads']} threads on "
        f"{machine['cores']} cores, {machine['system']}."
    )


def cpu_features() -> list[str]:
    fields = _cpu_fields()
    present = fields.get("flags", fields.get("Features", "")).split()
    return [feature for feature in _FEATURES if feature in present]


def _cpu_fields() -> dict[str, str]:
    file = Path("/proc/cpuinfo")
    return dict(re.findall(r"^(.+?)\s*: (.*)$", file.read_text() if file.exists() else "", re.M))


def commit() -> str:
    try:
        name = install.run("git", "rev-parse", "--short", "HEAD").strip()
        changes = install.run("git", "--no-optional-locks", "status", "-s", "--", *_MEASURED)
    except install.SetUpError:
        return "unknown"
    return f"{name}-dirty" if changes else name
