"""The threads that read and pack a model's weights."""

import signal
import sys
import threading
import time

import numpy as np
import pytest

from tests.support import shell
from umbel.backends.native import _kernels
from umbel.backends.native.packing import PackedWeights
from umbel.model.ops import Parameter
from umbel.model.weights import Tensor

LATE = """
import sys, threading
from umbel import load
def work():
    threading.main_thread().join()
    print(load(sys.argv[1]).info.family)
threading.Thread(target=work).start()
"""


def fill(count, on_read, sliceable=True):
    def read(start, stop):
        on_read()
        return np.zeros((stop - start, 8), np.float32)

    weights = {str(index): Tensor((8, 8), "float32", read, sliceable) for index in range(count)}
    packed = PackedWeights(_kernels.Cpu("portable", 1), weights, lambda _: "float32")
    for name in weights:
        packed.matrix(Parameter(name, (8, 8)))
    packed.fill(4)


def test_slices_are_read_at_once():
    barrier = threading.Barrier(4, timeout=60)
    fill(4, barrier.wait)
    assert not barrier.broken


def test_whole_matrices_are_read_by_the_callers_thread():
    readers = []
    fill(8, lambda: (readers.append(threading.current_thread()), time.sleep(0.01)), False)
    assert readers == [threading.current_thread()] * 8


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def fail():
    raise OSError("The disk is gone.")


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize(("mishap", "error"), [(fail, OSError), (interrupt, KeyboardInterrupt)])
def test_a_mishap_ends_the_rest(ctrl_c, mishap, error):
    reads, once = [], threading.Lock()

    def on_read():
        reads.append(threading.current_thread())
        time.sleep(0.05)
        if threading.main_thread() in reads and once.acquire(blocking=False):
            mishap()

    with pytest.raises(error):
        fill(400, on_read)
    assert "umbel-load" not in [thread.name for thread in threading.enumerate()]
    assert len(reads) < 400


def test_a_thread_may_load_after_the_main_one_has_ended(llama_folder):
    assert shell.run([sys.executable, "-c", LATE], llama_folder) == ("llama\n", "")
