"""A job's rows through Ray Data: one task reads, and actors with an engine each answer."""

import logging
import math
import os
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from umbel.errors import OptionError, UmbelError, warn
from umbel.host import default_threads
from umbel.jobs import ray_actors
from umbel.jobs.answers import weight
from umbel.jobs.job import JobSpec
from umbel.jobs.ray_session import ray_session
from umbel.jobs.reading.input_file import InputFile

_CPUS_PER_WORKER = 4
_CALLS = 2  # at once in an actor, so that one chunk's last rows do not leave the engine idle
_BYTES_PER_WORKER = 1 << 26  # of chunks on their way, in Ray's object store
_ON_THE_CPU = ("device", "cpu"), ("backend", "native"), ("dtype", "int8"), ("dtype", "int4")
_PATHS = ("checkpoint", "tokenizer", "chat_template", "adapter", "draft")


class RayOptions(NamedTuple):
    address: str | None = None
    workers: int | None = None
    cpus_per_worker: int | None = None
    gpus_per_worker: float = 0
    retries: int = 3


@contextmanager
def ray_pool(options: RayOptions, work: JobSpec) -> Iterator["RayPool"]:
    device = str(work.load.get("device", "auto"))
    if device.startswith("cuda") and not options.gpus_per_worker:
        raise OptionError(f"device={device!r} on Ray needs --gpus-per-worker.")
    for name, value in _ON_THE_CPU:
        if options.gpus_per_worker and work.load.get(name) == value:
            raise OptionError(f"{name}={value!r} has no use for --gpus-per-worker. Leave one out.")
    cores = default_threads()
    cpus = options.cpus_per_worker or min(_CPUS_PER_WORKER, cores)
    if options.address is None and options.workers and not options.cpus_per_worker:
        cpus = max(cores // options.workers, 1)
    elif options.address and not options.cpus_per_worker:
        cpus = 0  # it depends on the cluster's nodes
    with ray_session(options.address, max(cores, cpus * (options.workers or 1))), _explained():
        yield RayPool(options._replace(cpus_per_worker=cpus), work)


class RayPool:
    def __init__(self, options: RayOptions, work: JobSpec) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        largest = int(max(node.get("CPU", 0) for node in nodes))
        cpus = options.cpus_per_worker or min(_CPUS_PER_WORKER, largest or _CPUS_PER_WORKER)
        gpus = options.gpus_per_worker
        places = sum(_places(node, cpus, gpus) for node in nodes)
        self._workers, self._retries = options.workers or max(places, 1), options.retries
        if places < self._workers:
            lack = f"Ray has room for {places} of {self._workers} workers with {cpus} CPUs"
            lack += f" and {gpus:g} GPUs" * bool(gpus)
            if options.address is None:
                raise OptionError(f"{lack} each. Ask for less.")
            warn(f"{lack} each. The rest start when the cluster grows.")
        self._resources: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus}

        load: dict[str, Any]
        load = {k: _absolute(v) if k in _PATHS else v for k, v in work.load.items()}
        if loras := work.load.get("lora"):
            load |= {"lora": {name: _absolute(source) for name, source in loras.items()}}
        load.setdefault("threads", cpus)
        if not gpus and load.get("device", "auto") == "auto":
            load["device"] = "cpu"  # a GPU of the node is some other actor's
        self._work = work._replace(model=_absolute(work.model), load=load)
        # On a worker, so that this machine needs neither the model nor the room for it.
        as_task = ray.remote(max_retries=self._retries, max_calls=1, **self._resources)
        self.fingerprint, heard = ray.get(as_task(ray_actors.probe).remote(self._work))
        self._told: set[str] = set()
        self._tell(heard)

    def lines(self, source: InputFile, rows: range, seed: int) -> Iterator[bytes]:
        import ray.data

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1  # a block for each chunk, or Ray would gather them
        context.execution_no_progress_timeout_s = -1  # a slow model is no fault
        context.max_consecutive_actor_init_deaths = self._retries
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=_BYTES_PER_WORKER * self._workers
        )
        _quieten(context)

        left, concurrency = len(rows), self._work.concurrency
        filling = 2 * concurrency // weight(self._work.recipe.options, concurrency)  # rows
        size = min(filling, math.ceil(left / (self._workers * _CALLS)))
        # The input is read where the command runs. That task takes no CPU, so none can starve it.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        chunks = ray.data.read_datasource(
            ray_actors.datasource(partial(_chunks, source, rows, size)),
            override_num_blocks=1,
            num_cpus=0,
            label_selector=here,
            ray_remote_args={"max_retries": self._retries},
        )
        share = self._work._replace(concurrency=max(concurrency // _CALLS, 1), version_1=False)
        answered = chunks.map_batches(
            ray_actors.Worker,
            fn_constructor_args=(share, seed, self.fingerprint),
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=min(self._workers, math.ceil(left / size)),
                max_concurrent_calls_per_actor=_CALLS,
                max_tasks_in_flight_per_actor=_CALLS,
                enable_true_multi_threading=True,
            ),
            max_restarts=self._retries,
            max_task_retries=self._retries,
            **self._resources,
        )
        for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow"):
            for answer in batch["answers"].to_pylist():
                lines, heard = pickle.loads(answer)
                self._tell(heard)
                yield from lines

    def _tell(self, heard: list[str]) -> None:
        for message in heard:
            if message not in self._told:  # each worker may give the same warning
                self._told.add(message)
                warn(message)


def _quieten(context: Any) -> None:
    """The job reports its own progress. Ray's log files keep what it has to say."""
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # they cap the retries


def _chunks(source: InputFile, rows: range, size: int) -> Iterator[bytes]:
    """Pickled, since Arrow would force the fields of all rows into one shape."""
    read = source.rows(rows.start, rows.stop)
    while chunk := list(islice(read, size)):
        yield pickle.dumps(chunk)


def _places(node: dict[str, float], cpus: int, gpus: float) -> int:
    return int(min(node.get("CPU", 0) / cpus, node.get("GPU", 0) / gpus if gpus else math.inf))


def _absolute(name: str) -> str:
    """A cluster's workers have a working directory of their own."""
    return os.path.abspath(name) if os.path.exists(name) else name  # noqa: PTH100, PTH110


@contextmanager
def _explained() -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        cause: Any = error
        while inner := getattr(cause, "cause", None) or cause.__cause__:
            cause = inner
        if isinstance(cause, UmbelError):
            raise cause from None
        last = str(cause).strip().rpartition("\n")[2].partition(". ")[0].rstrip(".")
        raise UmbelError(
            f"Ray gave up ({type(cause).__name__}: {last}). The same command carries on; see "
            "--retries, and Ray's logs."
        ) from None
