"""Times Umbel and transformers in turn on the same token ids, and prints a Markdown table.

Run it as `make bench`, with nothing else running. Only ratios within one run mean anything.
"""

import argparse
import random
import statistics
import sys
import time

import umbel
from benchmarks.engines import Engine, transformers_engine, umbel_engine
from benchmarks.workloads import WORKLOADS, Workload, cut_prompts, english_text

_LONG_ENOUGH = 45  # seconds: an engine that has run this long on a workload is not repeated


def measure(
    engines: dict[str, Engine], workload: Workload, corpus: list[int], runs: int, rng: random.Random
) -> dict[str, float]:
    """Each engine's median seconds for the whole call."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(runs):
        prompts = cut_prompts(workload, corpus, rng)
        for name, engine in engines.items():
            if sum(times[name]) > _LONG_ENOUGH:
                continue
            time.sleep(0.3)  # the last engine's threads stop spinning
            start = time.perf_counter()
            lengths = engine(workload, prompts)
            times[name].append(time.perf_counter() - start)
            if lengths != workload.output_lengths:
                raise RuntimeError(f"{name} did other work than it was asked: {lengths}")
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", help="Umbel's")
    parser.add_argument(
        "--peers", nargs="*", default=["bfloat16", "float32"], help="the dtypes of transformers"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="chooses the prompts")
    arguments = parser.parse_args()

    model = umbel.load(arguments.model, dtype=arguments.dtype)
    engines = {f"Umbel {arguments.dtype}": umbel_engine(model)}
    for dtype in arguments.peers:
        peer = transformers_engine(arguments.model, dtype, model.info.threads)
        engines[f"transformers {dtype}"] = peer
    corpus = model.tokenizer.encode(english_text())
    rng = random.Random(arguments.seed)
    measure(engines, Workload((8,), 4), corpus, 1, rng)  # warm up

    print(f"{arguments.model}, {model.info.instruction_set}, {model.info.threads} threads\n")
    print("| Workload |", " | ".join(engines), "| Fastest peer over Umbel |")
    print("|---" * (len(engines) + 2) + "|")
    for name in arguments.workloads:
        ours, *peers = measure(engines, WORKLOADS[name], corpus, arguments.runs, rng).values()
        cells = [name, *(f"{seconds:.2f} s" for seconds in (ours, *peers))]
        print("|", " | ".join(cells), f"| {min(peers) / ours:.1f} |" if peers else "| |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
