"""`umbel batch`: its speed beside the library's, and its memory as the input grows."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import provenance
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.worker import EngineError
from benchmarks.workloads import WORKLOADS, Prompts, Workload

_ROWS = 10_000, 100_000
# The peak of this process alone: ru_maxrss would start from its parent's.
_WITH_PEAK = """
import atexit, pathlib
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1]))
from umbel.cli.main import main
main()
"""


def measure(bench: Bench) -> dict[str, Any]:
    workload = WORKLOADS["batch"]
    worker = bench.worker(Contender("umbel", "bfloat16"), workload.model)
    worker.time(workload.shortened(), bench.prompts(workload.shortened()))
    seconds: dict[str, list[float]] = {"library": [], "job": [], "start": []}
    for _ in range(bench.flags.runs or 3):
        seconds["library"].append(worker.time(workload, bench.prompts(workload)))
        start, job = worker.call(timed_job, workload, bench.prompts(workload))
        seconds["start"].append(start)
        seconds["job"].append(job)
        log("  " + ", ".join(f"{name} {each[-1]:.2f} s" for name, each in seconds.items()))
    bench.close()
    data: dict[str, Any] = {name: statistics.median(each) for name, each in seconds.items()}
    data["machine"] = provenance.machine(bench.flags.threads)
    return data | {"memory": [[rows, _peak_mib(rows)] for rows in _ROWS]}


def timed_job(engine: Any, workload: Workload, prompts: Prompts) -> tuple[float, float]:
    """In the worker, on its loaded model: the seconds to hash that, and from file to file."""
    from contextlib import nullcontext

    from umbel.jobs.job import JobSpec, ThisProcess, run_job
    from umbel.jobs.output import Output
    from umbel.jobs.reading.input_file import InputFile
    from umbel.jobs.recipe import Recipe

    recipe = Recipe({"max_tokens": workload.new_tokens, "ignore_eos": True, "speculate": 0})
    work = JobSpec(engine.lm.info.source, {}, recipe)
    with tempfile.TemporaryDirectory() as folder:
        rows, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        began = time.perf_counter()
        workers = ThisProcess(engine.lm, work)
        ready = time.perf_counter()
        with Output(results, rows) as output:
            run_job(InputFile(rows, recipe.wanted), output, work, 0, lambda _: nullcontext(workers))
        ended = time.perf_counter()
        records = map(json.loads, results.read_bytes().splitlines())
        lengths = [len(record["completions"][0]["tokens"]) for record in records]
    if lengths != workload.output_lengths:
        raise RuntimeError(f"the job made {lengths} tokens")
    return ready - began, ended - ready


def _peak_mib(rows: int) -> float:
    from tests.support.tiny import write_llama

    with tempfile.TemporaryDirectory() as folder:
        model, source = write_llama(Path(folder, "model")), Path(folder, "in.txt")
        source.write_text("".join(f"Once upon a time, {row}\n" for row in range(rows)))
        command = [sys.executable, "-c", _WITH_PEAK, "batch", source, Path(folder, "out.jsonl")]
        command += ["-m", model, "--max-tokens", "1", "--threads", "1"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise EngineError(f"umbel batch ended with status {done.returncode}")
    return int(done.stdout.split()[0]) / 1024


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    share = data["library"] / data["job"]
    rows = [
        ["The batch workload, with `generate`", f"{data['library']:.2f} s", ""],
        ["The same as a job, from file to file", f"{data['job']:.2f} s", ""],
        ["The job's share of the library's throughput", f"{share:.0%}", "at least 90%"],
        ["Once for each run, after loading: hashing the model", f"{data['start']:.2f} s", ""],
        *(
            [f"Peak memory, {count:,} rows on a tiny model", f"{peak:.0f} MiB", "flat"]
            for count, peak in data["memory"]
        ),
    ]
    figures = table(["Batch jobs", "Measured", "Target"], rows)
    return {"jobs": f"{figures}\n\n{provenance.describe(data['machine'])}"}
