"""A new grammar is first compiled in another process, since only a process can be stopped.

One that passes is known to end, and the model then compiles it for its own vocabulary.
"""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process

import umbel
from umbel.decoding.grammar_text import refusal
from umbel.openai_api.fields import FieldError, Json
from umbel.server import lanes, trial_process
from umbel.server.errors import HttpError

_QUICK_SECONDS = 0.25  # enough for nearly all grammars, which so never wait for a slow one
_REMEMBERED = 64
_KINDS = {"json_schema": dict, "regex": str, "grammar": str}


class GrammarTrials:
    def __init__(self, seconds: float, model: "umbel.LanguageModel") -> None:
        """`seconds` of CPU time for each, or 0 for no trial."""
        self._seconds, self._model = seconds, model
        self._rounds = [_Round(s) for s in sorted({min(_QUICK_SECONDS, seconds), seconds}) if s]
        self._verdicts: dict[str, Json] = {}  # least recently used first

    async def passed(self, options: Json) -> Json:
        """The options to give the model. A value of the wrong type is left for it to refuse."""
        tools, adapter = options.get("tools"), options.get("adapter")
        has_tools = isinstance(tools, list) and isinstance(adapter, str | None)
        if has_tools and tools and (form := self._model._reply_format(adapter)):
            schemas = [tool["function"]["parameters"] for tool in tools]  # they share one budget
            await self._passed("tools", [schemas, form.delimiters_as_text])
        for name, kind in _KINDS.items():
            if isinstance(options.get(name), kind):
                verdict = await self._passed(name, options[name])
                if name == "grammar" and verdict:  # as Lark, so that GBNF is not converted twice
                    return options | {name: verdict["text"]}
        return options

    async def close(self) -> None:
        for each in self._rounds:
            await each.stop()

    async def _passed(self, name: str, value: object) -> Json:
        verdict = await self._verdict(name, json.dumps([name, value]))
        if "error" in verdict:
            raise FieldError(name, verdict["error"], verdict.get("code"))
        lanes.choose("slow grammars" if verdict.get("slow") else "grammars")
        return verdict

    async def _verdict(self, name: str, line: str) -> Json:
        for each in self._rounds:
            if line not in self._verdicts:
                async with each.turn:
                    if line not in self._verdicts:
                        await self._try(each, name, line)
        verdict = self._verdicts[line] = self._verdicts.pop(line, {})
        if len(self._verdicts) > _REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]
        return verdict

    async def _try(self, each: "_Round", name: str, line: str) -> None:
        outcome = await each.run(line)
        if not (status := outcome.get("status")):
            self._verdicts[line] = outcome | {"slow": each is not self._rounds[0]}
            return
        if status == -signal.SIGPROF:
            if each is not self._rounds[-1]:
                return
            limit = f"{self._seconds:g} seconds (--compile-timeout)"
        elif status == -signal.SIGABRT:  # as Rust ends when it is refused memory
            limit = f"{trial_process.MEMORY // 2**20} MiB"
        else:
            raise ChildProcessError(status)
        error = refusal(name, f"compiling it takes more than this server's limit of {limit}")
        self._verdicts[line] = {"error": str(error), "code": "over_limit"}


class _Round:
    """A process that gives each grammar so many seconds."""

    def __init__(self, seconds: float) -> None:
        self.turn = asyncio.Lock()
        self._command = sys.executable, "-P", "-m", trial_process.__name__, str(seconds)
        self._process: Process | None = None

    async def run(self, line: str) -> Json:
        """The verdict, or the `status` that the trial ended with. Cancelling it ends the work."""
        if not self._process or self._process.returncode is not None:
            self._process = await self._start()
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(line.encode() + b"\n")
            answer = await process.stdout.readline()
        except asyncio.CancelledError:
            await self.stop()
            raise
        return dict(json.loads(answer)) if answer else {"status": await process.wait() or 1}

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            assert process.stdin is not None
            process.stdin.close()
            await process.wait()

    async def _start(self) -> Process:
        try:
            return await asyncio.create_subprocess_exec(
                *self._command,
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                limit=2**26,
                start_new_session=True,  # which Ctrl-C does not reach
            )
        except OSError as error:  # descriptors, processes or memory have run out
            message = f"No process can start to compile this: {error.strerror}. Try again shortly."
            raise HttpError(503, message, headers={"retry-after": "1"}) from None
