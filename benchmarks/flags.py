"""The benchmark's command line."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from benchmarks.engines import TITLES
from benchmarks.lineup import DTYPES
from benchmarks.sections import SECTIONS
from benchmarks.workloads import WORKLOADS
from umbel.host import default_threads

_NARROWING = "engines", "workloads", "dtypes", "windows", "text"
_ON_REQUEST = "release", "pytorch", "server", "jobs"  # with these, a run would pass an hour


def parse() -> Namespace:
    parser = _parser()
    flags = parser.parse_args()
    flags.narrowed = any(getattr(flags, name) for name in _NARROWING)
    if flags.publish and flags.narrowed:
        parser.error("--publish takes whole sections, and a part of one is not stored")
    if not flags.patience >= 1:
        parser.error("--patience must be at least 1")
    if not flags.only:
        if flags.narrowed:
            flags.only = ["quantisation" if flags.windows or flags.text else "table"]
        else:
            flags.only = [] if flags.publish else [n for n in SECTIONS if n not in _ON_REQUEST]
    return flags


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m benchmarks", description="Umbel beside other engines.")
    add = parser.add_argument
    add("--only", **_some_of(SECTIONS, f"in place of all but {', '.join(_ON_REQUEST)}"))
    add("--runs", type=_count, metavar="N", help="timed runs of each engine, in place of 1 to 9")
    add("--threads", type=_count, metavar="N", default=default_threads(), help="for every engine")
    add(
        "--patience",
        type=float,
        default=2.0,
        metavar="X",
        help="stop a peer at X times the fastest peer's time (%(default)s; inf lets all finish)",
    )
    add(
        "--results",
        type=Path,
        default=Path(__file__).with_name("results.json"),
        metavar="FILE",
        help="the file that sections are merged into (benchmarks/results.json)",
    )
    add("--set-up", action="store_true", help="install the peers, convert the models, and stop")
    add(
        "--publish",
        action="store_true",
        help="write the stored figures into the documents; measures only what --only names",
    )

    add = parser.add_argument_group(
        "a quick look", "These run a part of one section, which is printed and not stored."
    ).add_argument
    add("--engines", **_some_of(TITLES, "for table, growth, models and quantisation"))
    add("--workloads", **_some_of(WORKLOADS, "for table, shares and isa"))
    add("--dtypes", **_some_of(DTYPES, "for table, shares, quantisation, speculation and adapters"))
    add("--windows", type=_count, metavar="N", help="for quantisation: the text's first N")
    add("--text", type=Path, metavar="FILE", help="for quantisation, in place of the GPL-3 text")
    return parser


def _some_of(names: Collection[str], purpose: str) -> dict[str, Any]:
    listed = f"{purpose}: {', '.join(names)}"
    return {"nargs": "+", "choices": list(names), "metavar": "NAME", "help": listed}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
