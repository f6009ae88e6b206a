"""Umbel beside other engines. Tables go to stdout, and progress to stderr."""

import sys
import time
from argparse import Namespace
from contextlib import closing

from benchmarks import flags as command_line
from benchmarks import install, provenance, results
from benchmarks.driver import Bench
from benchmarks.install import SetUpError, log
from benchmarks.publish import PublishError, publish
from benchmarks.sections import SECTIONS, gguf, growth, models, table
from benchmarks.worker import EngineError


def main() -> int:
    flags = command_line.parse()
    if flags.set_up:
        sections = table, growth, models, gguf
        for contender, model in (each for section in sections for each in section.entrants()):
            install.python(contender.engine)
            install.source(contender, model)
        return 0
    finished = [_run(name, flags) for name in flags.only]
    if flags.publish:
        publish(results.read(flags.results), install.ROOT)
    return 0 if all(finished) else 1


def _run(name: str, flags: Namespace) -> bool:
    log(f"\n== {name}")
    start, commit = time.perf_counter(), provenance.commit()
    record = results.read(flags.results).for_section(name, provenance.machine(flags.threads))
    try:
        with closing(Bench(flags)) as bench:
            data = SECTIONS[name].measure(bench)
    except (EngineError, SetUpError) as error:
        log(f"{name} failed: {error}")
        return False
    seconds = round(time.perf_counter() - start)
    record.sections[name] = results.Section(
        commit, time.strftime("%Y-%m-%d"), seconds, bench.versions, data
    )
    for block in record.blocks(name).values():
        print(f"\n{block}", flush=True)
    if flags.narrowed:
        log(f"\n{name} took {seconds} s. It ran only in part, so it is not stored.")
    else:
        record.write(flags.results)
        log(f"\n{name} took {seconds} s, and is stored in {flags.results}.")
    return True


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (SetUpError, PublishError, results.ResultsError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
