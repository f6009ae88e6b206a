"""The server beside the library that it serves, under a long mixed load, and with costly ones."""

import random
import statistics
import time
from collections import Counter
from typing import Any

from benchmarks import load, neighbours, provenance
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.worker import EngineError
from benchmarks.workloads import SMALL, Workload

_STREAMS = Workload((32,) * 2 * load.CLIENTS, 64)
_MIXED, _WAVES = 2000, 4
_SMALL_CACHE = "64MB"  # so that the first wave fills it
_PROBES, _PROBE_TOKENS, _ROOMY_CACHE = 21, 32, 512 * 10**6
_HEAD_START = 20  # seconds: for the longest prompt to be read, and a grammar's masks to grow slow


def measure(bench: Bench) -> dict[str, Any]:
    flags = f"--threads={bench.flags.threads}", "--dtype=bfloat16"
    machine = {"machine": provenance.machine(bench.flags.threads)}
    return machine | _throughput(bench, flags) | _endurance(bench, flags) | _first_tokens(flags)


def _throughput(bench: Bench, flags: tuple[str, ...]) -> dict[str, Any]:
    worker = bench.worker(Contender("umbel", "bfloat16"), SMALL)
    seconds: dict[str, list[float]] = {"library": [], "server": []}
    with load.serving(SMALL, *flags) as server:
        for workload in _STREAMS.shortened(), *[_STREAMS] * (bench.flags.runs or 3):
            options = {"max_tokens": workload.new_tokens, "ignore_eos": True, "stream": True}
            options |= {"temperature": 1, "seed": 0}
            requests = [load.Request({"prompt": p} | options) for p in bench.prompts(workload)]
            seconds["library"].append(worker.call(load.library_seconds, requests))
            before, start = server.metric("umbel_generated_tokens_total"), time.perf_counter()
            outcomes = server.load(requests)
            seconds["server"].append(time.perf_counter() - start)
            made = server.metric("umbel_generated_tokens_total") - before
            if outcomes.keys() != {"200"} or made != sum(workload.output_lengths):
                raise EngineError(f"the server made {made:.0f} tokens, in {dict(outcomes)}")
            log("  " + ", ".join(f"{name} {each[-1]:.2f} s" for name, each in seconds.items()))
    tokens = sum(_STREAMS.output_lengths)
    return {name: tokens / statistics.median(each[1:]) for name, each in seconds.items()}


def _endurance(bench: Bench, flags: tuple[str, ...]) -> dict[str, Any]:
    (text,) = bench.prompts(Workload((4096,), 0))
    requests, size = load.mixed_requests(_MIXED, text), _MIXED // _WAVES
    outcomes, memory = Counter[str](), []
    with load.serving(SMALL, *flags, f"--cache-memory={_SMALL_CACHE}") as server:
        for start in range(0, _MIXED, size):
            outcomes += server.load(requests[start : start + size])
            server.settle()
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)  # Linux only
            log(f"  {dict(outcomes)}, {memory[-1]:.0f} MiB")
        return {
            "outcomes": dict(outcomes),
            "memory": memory,
            "faults": server.metric(r'umbel_requests_total\{.*status="5\d\d"\}'),
            "held": server.metric(r'umbel_cache_pages\{state="held"\}'),
        }


def _first_tokens(flags: tuple[str, ...]) -> dict[str, Any]:
    kinds = {"one ordinary stream": neighbours.ordinary()} | neighbours.costly()
    return {"neighbours": {kind: _beside(kind, bodies, flags) for kind, bodies in kinds.items()}}


def _beside(kind: str, bodies: list[dict[str, Any]], flags: tuple[str, ...]) -> dict[str, float]:
    rng, seconds, memory = random.Random(0), [], []
    with load.serving(SMALL, *flags, f"--cache-memory={_ROOMY_CACHE}") as server:

        def probe() -> float:
            prompt = rng.choices(range(1000, 9000), k=_PROBE_TOKENS)
            request = load.Request({"prompt": prompt, "max_tokens": 1, "stream": False})
            start = time.perf_counter()
            if server.load([request]) != {"200": 1}:
                raise EngineError(f"a small request failed beside {kind}")
            return time.perf_counter() - start

        def megabytes() -> float:
            """Resident, less the pages of the cache that are in use. Linux only."""
            pages = server.metric("umbel_cache_pages.*")
            used = pages - server.metric(r'umbel_cache_pages\{state="free"\}')
            resident = server.metric("process_resident_memory_bytes")
            return (resident - _ROOMY_CACHE * used / pages) / 10**6

        probe()
        idle = megabytes()
        with neighbours.beside(server.port, bodies) as outcomes:
            time.sleep(_HEAD_START)
            for _ in range(_PROBES):
                time.sleep(rng.uniform(0.2, 0.6))
                seconds.append(probe())
                memory.append(megabytes() - idle)
    log(f"  beside {kind}: {statistics.median(seconds):.3f} s, {dict(outcomes)}")
    return {"median": statistics.median(seconds), "worst": max(seconds), "memory": max(memory)}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    outcomes, step = data["outcomes"], _MIXED // _WAVES
    answered, left = outcomes.get("200", 0), outcomes.get("abandoned", 0)
    memory = ", ".join(f"{each:.0f}" for each in data["memory"])
    rows = [
        [f"The library, {load.CLIENTS} threads", f"{data['library']:.0f} tokens/s", ""],
        [f"The server, {load.CLIENTS} streaming clients", f"{data['server']:.0f} tokens/s", ""],
        ["The server's share", f"{data['server'] / data['library']:.0%}", "at least 85%"],
        [f"Of {_MIXED:,} mixed requests: answered, abandoned", f"{answered:,}, {left:,}", ""],
        ["Status 5xx", f"{data['faults']:.0f}", "0"],
        [f"Resident memory after each {step}", f"{memory} MiB", "flat"],
        ["Pages still held at the end", f"{data['held']:.0f}", "0"],
    ]
    ordinary, *costly = (each["median"] for each in data["neighbours"].values())
    what = "A first token beside the worst costly neighbour, over beside an ordinary one"
    rows.append([what, f"{max(costly) / ordinary:.1f}", "at most 5"])
    beside = [
        [
            kind[0].upper() + kind[1:],
            f"{1000 * each['median']:.0f} ms",
            f"{each['median'] / ordinary:.1f}",
            f"{1000 * each['worst']:.0f} ms",
            f"{each['memory']:.0f} MB",
        ]
        for kind, each in data["neighbours"].items()
    ]
    return {
        "server": table(["Load", "Measured", "Target"], rows),
        "server-machine": provenance.describe(data["machine"]),
        "neighbours": table(["Beside", "First token", "Ratio", "Slowest", "More memory"], beside),
    }
