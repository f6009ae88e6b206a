"""Run the GPU tests, race transformers on random models, and write the figures. It needs no
network, and ends within 8 minutes. The status is 0 if the tests pass and every target is met."""

import json
import signal
import sys
import time
from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import install, provenance
from benchmarks.gpu_check import report
from benchmarks.gpu_check.build import provide_umbel
from benchmarks.gpu_check.processes import run_until
from benchmarks.gpu_check.report import COMPILED, EAGER, UMBEL
from benchmarks.gpu_check.session import Plan, Session
from benchmarks.install import SetUpError, log
from benchmarks.workloads import WORKLOADS

_GRACE = 20  # seconds after the last deadline, when even a process that cannot be killed is left
_NEEDED = "torch", "triton", "transformers", "pytest", "hypothesis", "scipy"
_WORKLOADS = {name: WORKLOADS[name] for name in ("single", "branch", "beam")}

ON_A_CARD = Plan(
    "cuda",
    "bfloat16",
    [
        *(("1B", UMBEL), ("1B", EAGER), ("8B", UMBEL), ("1B", COMPILED), ("135M", UMBEL)),
        *(("135M", EAGER), ("8B", EAGER), ("135M", COMPILED), ("8B", COMPILED)),
    ],
    _WORKLOADS,
    seeded=(600, 32),
    # By file, since the others import PEFT and more.
    tests=[
        *("-m", "gpu and not hub and not large", "tests/cuda"),
        *("tests/pytorch/test_gpus.py", "tests/pytorch/test_draws.py"),
    ],
    seconds=450,
)
REHEARSAL = ON_A_CARD._replace(
    device="cpu",
    entrants=[("tiny", engine) for engine in (UMBEL, EAGER, COMPILED)],
    workloads={name: each.shortened() for name, each in _WORKLOADS.items()},
    seeded=(9, 2),
    tests=["tests/test_names.py"],
)


def check(plan: Plan, out: Path) -> bool:
    began = time.monotonic()
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise SetUpError(
            f"{sys.executable} lacks {', '.join(missing)}. Install that, or name another Python, "
            "as in: make gpu-check PYTHON=/opt/conda/bin/python"
        )
    with TemporaryDirectory(prefix="umbel-gpu-check-") as folder:
        shapes, deadline = dict(plan.entrants), began + 0.4 * plan.seconds
        set_up = sys.executable, "-m", "benchmarks.gpu_check.set_up", plan.device, folder, *shapes
        status, output = run_until(deadline, *set_up)
        if status != 0:
            raise SetUpError(output[-2000:].strip() if status else "Setting up ran out of time.")
        card = json.loads(next(line for line in output.splitlines() if line.startswith('{"name"')))
        provide_umbel(Path(folder, "site"), deadline)
        out.mkdir(parents=True, exist_ok=True)
        log(f"Testing and warming up on {card['name']}. Figures go to {out} as they come.")
        session = Session(plan, began, Path(folder), out, card=card, commit=provenance.commit())
        session.run()
    figures = session.figures
    print(f"\n{report.render(figures)}")
    if plan.device == "cpu":
        return figures["tests"]["passed"] and not report.gaps(figures)
    return figures["tests"]["passed"] and all(t.verdict == "met" for t in report.targets(figures))


if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=install.HOME / "gpu-check", help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    flags = parser.parse_args()
    chosen = REHEARSAL if flags.rehearse else ON_A_CARD
    signal.alarm(int(chosen.seconds) + _GRACE)
    try:
        sys.exit(not check(chosen, flags.out))
    except SetUpError as error:
        sys.exit(str(error))
