"""Joins a Ray cluster, or starts a Ray that stays on this machine."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from umbel.errors import OptionError, UmbelError
from umbel.extras import require

_CONNECT_SECONDS = 10


@contextmanager
def ray_session(address: str | None, local_cpus: int) -> Iterator[None]:
    require("ray", "--ray")
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray's notices of lost workers
        stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0"))
        if address is None:
            _start(stack, local_cpus)
        else:
            _join(stack, address)
        yield


def _start(stack: ExitStack, cpus: int) -> None:
    if "ray" in sys.modules:
        raise UmbelError("Ray is already imported, so it is too late to keep it on loopback.")
    # Without this file in its HOME, Ray asks three clouds' metadata services where it runs, even
    # with usage statistics off.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="umbel-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    stack.enter_context(
        _environment(
            # Read on import. Otherwise Ray swaps 127.0.0.1 for the address that faces the internet.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # its workers would install packages
            RAY_USE_TLS="0",  # making a certificate looks that address up too
            RAY_AUTH_MODE="token",  # other users of the machine can reach loopback
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            PYTHONUSERBASE=site.getuserbase(),  # it would move with HOME
        )
    )
    import ray  # noqa: F401 - while HOME is still the user's

    for_workers = {"HOME": str(Path.home())}  # the hub's cache is there
    with _environment(HOME=home):
        _init(
            stack,
            "local",  # and not the one in RAY_ADDRESS
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray asks Google's metadata service about a TPU that it finds
            include_dashboard=False,
            runtime_env={"env_vars": for_workers},
            _node_ip_address="127.0.0.1",
        )


def _join(stack: ExitStack, address: str) -> None:
    way_out = "Run the command on a node of the cluster, with --ray-address auto or HOST:PORT."
    try:
        url = urlsplit(f"//{address}")
        if address != "auto" and ("://" in address or not url.hostname or not url.port):
            raise ValueError
    except ValueError:
        raise OptionError(f"--ray-address {address} cannot be used. {way_out}") from None
    from ray.exceptions import RayError

    try:
        if address != "auto":  # Ray itself would retry for many minutes
            socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()
        _init(stack, address)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UmbelError(f"Cannot join the Ray at {address} ({cause}). {way_out}") from None


def _init(stack: ExitStack, address: str, **settings: Any) -> None:
    import ray

    stack.callback(ray.shutdown)
    # Ray Data's own actors set off a false alarm at the level of errors. Unlike os.environ, putenv
    # does not reach the processes that Ray starts, so their logs stay whole.
    os.putenv("RAY_BACKEND_LOG_LEVEL", os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"))
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as stderr:
        if not os.environ.get("UMBEL_DEBUG"):
            os.dup2(nowhere.fileno(), 2)  # Ray's C++ announces itself there
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **settings)
        finally:
            os.dup2(stderr.fileno(), 2)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
