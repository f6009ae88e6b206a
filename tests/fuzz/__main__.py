"""python -m tests.fuzz TARGET SECONDS [FIRST_SEED]: prints a case of each kind that escapes."""

import faulthandler
import itertools
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

from tests.fuzz.targets import TARGETS, survives

name, seconds, first = [*sys.argv[1:], 0][:3]
outcomes, places = Counter(), set()
faulthandler.enable()
warnings.simplefilter("ignore")
with tempfile.TemporaryDirectory() as folder:
    attempt = TARGETS[name](Path(folder))
    end = time.monotonic() + float(seconds)
    for seed in itertools.count(int(first)):
        if (start := time.monotonic()) > end:
            break
        try:
            outcomes["read" if survives(attempt, Random(seed)) else "refused"] += 1
        except KeyboardInterrupt:
            break
        except BaseException as error:  # a panic in Rust is no Exception
            outcomes["escaped"] += 1
            place = type(error), traceback.extract_tb(error.__traceback__)[-1][:2]
            if place not in places:
                places.add(place)
                print(f"Seed {seed}:", file=sys.stderr)
                traceback.print_exception(error, limit=-4)
        if (taken := time.monotonic() - start) > 5:
            print(f"Seed {seed} took {taken:.0f} s", flush=True)
print(name, dict(outcomes))
sys.exit(bool(places))
