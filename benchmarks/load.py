"""A server process on loopback, and clients that take little of the CPU that they share with it."""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import Any, NamedTuple

from benchmarks import install
from benchmarks.worker import EngineError

CLIENTS = 16
_PATIENCE = 300  # seconds for one wave of requests


class Request(NamedTuple):
    fields: dict[str, Any]
    abandoned: bool = False

    def encode(self) -> bytes:
        path = "/v1/chat/completions" if "messages" in self.fields else "/v1/completions"
        body = json.dumps(self.fields)
        headers = f"Host: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
        return f"POST {path} HTTP/1.1\r\n{headers}\r\n{body}".encode()


class Target(NamedTuple):
    port: int

    def load(self, requests: Sequence[Request]) -> Counter[str]:
        """Send them from `CLIENTS` clients, each one at a time, and count how they end."""
        pending, outcomes = iter(requests), Counter[str]()

        async def client() -> None:
            for request in pending:
                outcomes[await self._send(request)] += 1

        async def main() -> None:
            async with asyncio.timeout(_PATIENCE):
                await asyncio.gather(*(client() for _ in range(CLIENTS)))

        try:
            asyncio.run(main())
        except (OSError, asyncio.IncompleteReadError) as error:
            raise EngineError(f"the server stopped answering: {error!r}") from None
        return outcomes

    def metric(self, pattern: str) -> float:
        """The sum of the samples whose name and labels match."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE)
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
        connection.close()
        return sum(map(float, re.findall(rf"^{pattern} (\S+)$", text, re.MULTILINE)))

    def settle(self) -> None:
        """Give the server a moment to notice the last clients that left."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and self.metric(
            "umbel_(?:queue_prompts.*|requests_in_progress)"
        ):
            time.sleep(0.05)

    async def _send(self, request: Request) -> str:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(request.encode())
            if request.abandoned:
                await (
                    reader.readuntil(b"\n\n") if request.fields["stream"] else asyncio.sleep(0.2)
                )
                return "abandoned"
            answer = await reader.read()
        finally:
            writer.close()
        status = answer[9:12].decode()
        broken = status == "200" and request.fields["stream"] and b"data: [DONE]" not in answer
        return "broken stream" if broken else status


@contextmanager
def serving(model: str, *flags: str) -> Iterator[Target]:
    command = [sys.executable, "-m", "umbel", "serve", "-m", model, "--port=0", *flags]
    variables = install.variables(UMBEL_API_KEY="")
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (port := re.search(r":(\d+)/v1", said)):
                said += (line := process.stderr.readline())
                if not line:
                    raise EngineError(f"the server did not start: {said.strip()}")
            yield Target(int(port[1]))
        finally:
            process.kill()


def library_seconds(engine: Any, requests: Sequence[Request]) -> float:
    """In a worker: the same requests from as many threads, with no events, JSON or sockets."""

    def generate(request: Request) -> None:
        engine.lm.generate(**{k: v for k, v in request.fields.items() if k != "stream"})

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(generate, requests))
    return time.perf_counter() - start


def mixed_requests(count: int, text: list[int]) -> list[Request]:
    """Short ones of every kind, cut from the token ids of a text. Every tenth is abandoned."""
    rng = random.Random(0)

    def cut(length: int) -> list[int]:
        start = rng.randrange(len(text) - length)
        return text[start : start + length]

    openings = [cut(32) for _ in range(8)]
    kinds: list[dict[str, Any]] = [
        {},
        {"temperature": 0, "stop": ["\n", "the"]},
        {"n": 3, "top_p": 0.9},
        {"logprobs": 5, "presence_penalty": 1},
        {"width": 3},
        {"json_schema": {"type": "array", "items": {"type": "integer"}}},
    ]
    requests = []
    for index in range(count):
        fields = {"stream": rng.random() < 0.5, "max_tokens": rng.randint(1, 6)}
        fields |= {"prompt": rng.choice(openings) + cut(rng.randint(1, 8))}
        if abandoned := index % 10 == 9:
            fields |= {"max_tokens": 10**5, "overflow": "slide", "ignore_eos": True, "n": 2}
        elif index % 10 == 3:
            fields["messages"] = [{"role": "user", "content": f"Name {fields.pop('prompt')[-1]}."}]
        elif index % 20 == 6:
            fields |= {"prompt": [cut(34), cut(4)], "echo": True, "logprobs": 1}
        else:
            fields |= rng.choice(kinds)
        requests.append(Request(fields, abandoned))
    return requests
