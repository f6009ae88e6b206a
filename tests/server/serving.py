"""Servers on loopback, and a client that hides nothing."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from umbel.server.running import Server, listen
from umbel.server.settings import ServerConfig

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
# It would run for hours.
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True, "overflow": "slide"}


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @classmethod
    def of(cls, response):
        return cls(response.status, response.headers, response.read().decode())

    @property
    def json(self):
        return strict_json(self.text)

    @property
    def events(self):
        *events, rest = self.text.split("\n\n")
        assert not rest
        data = [event.removeprefix("data: ") for event in events]
        return [each if each == "[DONE]" else strict_json(each) for each in data]


class Site:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.settings = {"base_url": f"{self.url}/v1", "api_key": "none", "max_retries": 0}
        self.client = openai.OpenAI(**self.settings)

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the answer still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *arguments, **keywords):
        with closing(self.send(*arguments, **keywords)) as connection:
            return Reply.of(connection.getresponse())

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_until_idle(self):
        until(lambda: self.metric("umbel_requests_in_progress") == 0)
        until(lambda: self.metric("umbel_queue_prompts") == 0)
        # A cancelled request's pages are freed when the step that is running ends.
        until(lambda: self.metric("umbel_cache_pages", state="held") == 0)


@contextmanager
def in_process(source, *flags, **variables):
    """`umbel serve` itself. Afterwards `log` has all that it printed after its address."""
    command = [sys.executable, "-m", "umbel", "serve", "-m", source, "--port=0", "--threads=1"]
    environment = os.environ | {"UMBEL_API_KEY": ""} | variables
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, *flags], env=environment, **output) as process:
        try:
            start = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/v1", start)):
                start += (line := process.stdout.readline())
                assert line, start
            site = Site(int(address[1]))
            site.process = process
            assert site.ask("/health").status == 200
            yield site
            if process.poll() is None:
                process.terminate()
            site.log = process.communicate(timeout=60)[0]
        finally:
            process.kill()


@contextmanager
def in_thread(model, **settings):
    """For tests that watch the engine."""
    with listen("127.0.0.1", 0) as listener:
        site = Site(listener.getsockname()[1])
        server = Server(model, ServerConfig(shutdown_timeout=0, **settings), "127.0.0.1")
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield site
        finally:
            server.handle_exit(0, None)
            thread.join()
