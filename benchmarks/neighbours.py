"""Requests that are within the server's limits, and as costly as they can be."""

import json
import random
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from benchmarks.load import Request

_LONG = {"max_tokens": 10**5, "ignore_eos": True}
_AMBIGUOUS = 'start: s "\\n"\ns: s s | C\nC: /[a-z ]/'


def ordinary() -> list[dict[str, Any]]:
    return [{"prompt": "Once upon a time", "stream": True} | _LONG]


def chain(rules: int, mark: int = 0) -> str:
    """A GBNF grammar that takes quadratic time to compile. Each `mark` gives another text."""
    links = "".join(f'r{rule} ::= "a" r{rule + 1}\n' for rule in range(rules))
    return f'root ::= r0\n{links}r{rules} ::= "b{mark}"\n'


def costly() -> dict[str, list[dict[str, Any]]]:
    """For each kind, the bodies that its clients send at once."""
    rng = random.Random(0)

    def ids(count: int) -> list[int]:
        return rng.choices(range(10, 100), k=count)

    sliding = {"n": 256, "context_length": 8, "repetition_penalty": 1.1}
    equal = {"prompt": [100] * 8000, "n": 256, "no_repeat_ngram": 4000}
    spaces = {"n": 16, "grammar": _AMBIGUOUS, "max_tokens": 1000, "stop": "\0"}
    return {
        "two batches of 128 prompts": [
            {"prompt": [ids(16) for _ in range(128)]} | _LONG for _ in range(2)
        ],
        "256 samples of 3 prompts of 340,000 ids": [
            {"prompt": [ids(340_000) for _ in range(3)]} | sliding | _LONG
        ],
        "16 prompts of a million characters": [{"prompt": "Once upon " * 10**5}] * 16,
        "16 samples in an ambiguous grammar": [{"prompt": "the list goes on and"} | spaces],
        "256 samples with n-grams of 4,000": [equal | _LONG],
        "16 grammars of 4,000 rules": [
            {"prompt": "a", "grammar": chain(4000, mark)} for mark in range(16)
        ],
    }


@contextmanager
def beside(port: int, bodies: list[dict[str, Any]]) -> Iterator[Counter[str]]:
    """A client for each body sends it again and again, and leaves at the end.

    It counts the answers: "200", or the message of a refusal.
    """
    outcomes, leaving = Counter[str](), threading.Event()

    def client(request: bytes) -> None:
        while not leaving.is_set():
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(request)
                connection.settimeout(0.1)
                answer, data = b"", b"-"
                while data and not leaving.is_set():
                    with suppress(TimeoutError):
                        data = connection.recv(2**16)
                        answer += data[: 2**12 - len(answer)]
            if not data:
                head, _, body = answer.partition(b"\r\n\r\n")
                status = head[9:12].decode()
                outcomes[status if status == "200" else json.loads(body)["error"]["message"]] += 1
                leaving.wait(0.5)

    threads = [threading.Thread(target=client, args=[Request(b).encode()]) for b in bodies]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        leaving.set()
        for thread in threads:
            thread.join()
