"""Tool calls and reasoning through the library, with each method."""

import json
import sys
from dataclasses import replace

import pytest

import umbel
from tests.support import tiny
from tests.support.replying import QUESTION, TOOLS, call, saying, write_model
from tests.support.shell import run
from tests.support.spy import Spy
from umbel.text.replies.parser import ReplyParser

LIGHT, WALK = call("light", '{"on": true}'), call("walk", '{"to": "猫"}')
POSSIBLE = [("light", {"on": on}) for on in (True, False)]
POSSIBLE += [("walk", {"to": to}) for to in ("Oslo", "猫")]
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
METHODS = {
    "greedy": {},
    "samples": {"n": 4},
    "beams": {"width": 3, "n": 2},
    "diverse": {"width": 4, "n": 2, "groups": 2, "diversity": 1.0},
    "stochastic": {"width": 3, "n": 3, "temperature": 1.0},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("replying"))


@pytest.fixture(scope="module")
def lm(folder):
    with umbel.load(folder, threads=1) as model:
        yield model


def calls_of(completion):
    return [(each.name, each.arguments) for each in completion.tool_calls]


def replies(lm, messages=QUESTION, **options):
    """The completions, which the events of a stream must join to."""
    options = {"seed": 0, "max_tokens": 300} | options
    completions = lm.generate(messages, **options).completions
    stream = lm.stream(messages, **options)
    events = list(stream)
    assert stream.result().completions == completions
    for index, completion in enumerate(completions):
        own = [event for event in events if event.index == index]
        for part in "text", "content", "reasoning":
            assert "".join(getattr(event, part) for event in own) == getattr(completion, part)
        assert [each for event in own for each in event.tool_calls] == completion.tool_calls
        assert [e.finish_reason for e in own if e.finish_reason] == [completion.finish_reason]
    return completions


def test_a_reply_is_split_into_its_parts(lm):
    text = f"<think>Café?</think>Wait.{LIGHT}\n{WALK}"
    (reply,) = replies(lm, **saying(lm, text, tools=TOOLS))
    assert (reply.text, reply.reasoning, reply.content) == (text, "Café?", "Wait.")
    assert calls_of(reply) == [("light", {"on": True}), ("walk", {"to": "猫"})]
    assert reply.finish_reason == "tool_calls"
    assert len({each.id for each in reply.tool_calls}) == 2
    plain = json.loads(json.dumps(umbel.Generation([], [reply], 0, 0).to_dict()))
    assert plain["completions"][0]["tool_calls"][1]["arguments"] == {"to": "猫"}


@pytest.mark.parametrize("method", METHODS)
def test_a_random_model_thinks_within_its_budget_and_makes_a_valid_call(lm, method):
    thinking = {"reasoning_effort": "high", "max_reasoning_tokens": 6}
    completions = replies(lm, **ONE_CALL, **thinking, **METHODS[method])
    for reply in completions:
        assert reply.finish_reason == "tool_calls"
        assert calls_of(reply)[0] in POSSIBLE
        assert 6 <= reply.tokens.index(lm.tokenizer.token_for("<"), 6) <= 6 + 3  # whole characters
        assert reply.reasoning.strip() == reply.text.partition("</think>")[0].strip() != ""
    assert len({each.id for c in completions for each in c.tool_calls}) == len(completions)


@pytest.mark.parametrize("method", METHODS)
def test_a_schema_holds_the_answer_after_the_thinking(lm, method):
    options = {"reasoning_effort": "high", "max_reasoning_tokens": 4, **METHODS[method]}
    for reply in replies(lm, json_schema=TOOLS[1]["parameters"], **options):
        assert reply.reasoning
        assert ("walk", json.loads(reply.content)) in POSSIBLE
        assert reply.finish_reason == "stop"


def test_choices_come_at_once_unless_thinking_is_asked_for(lm):
    text, choices = '<think>Hm</think>"b"', ["a", '"b"']
    (at_once,) = replies(lm, **saying(lm, text, choices=choices))
    assert at_once.text == at_once.content in choices
    (later,) = replies(lm, **saying(lm, text, choices=choices, max_reasoning_tokens=50))
    assert (later.reasoning, later.content) == ("Hm", '"b"')


def test_a_budget_of_nothing_and_one_that_is_not_reached(lm):
    (none,) = replies(lm, **saying(lm, "<think>Hm</think>A", max_reasoning_tokens=0))
    assert (none.text, none.reasoning) == ("<think></think>", "")
    (some,) = replies(lm, **saying(lm, "<think>Hm</think>A", max_reasoning_tokens=20))
    assert (some.reasoning, some.content) == ("Hm", "A")


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["light", "walk"]),
        ({"parallel_tool_calls": False}, ["light"]),
        ({"tool_choice": "walk"}, ["walk"]),
        ({"tool_choice": "none"}, []),
    ],
)
def test_the_choice_outranks_the_model(lm, options, names):
    (reply,) = replies(lm, **saying(lm, f"{LIGHT}\n{WALK}", tools=TOOLS, **options))
    assert [name for name, _ in calls_of(reply)] == names
    assert reply.finish_reason == ("tool_calls" if names else "stop")


@pytest.mark.parametrize("wrong", [call("fly", "{}"), call("light", '{"on": 1, "off": 2}')])
def test_a_call_that_has_begun_is_held_to_a_real_tool(lm, wrong):
    (reply,) = replies(lm, **saying(lm, f"Sure.{wrong}", tools=TOOLS))
    assert reply.content == "Sure."
    assert calls_of(reply)[0] in POSSIBLE


def test_a_call_has_no_key_that_its_tool_does_not_list(lm):
    tools = [{"name": "light", "parameters": {"properties": {"on": {"type": "boolean"}}}}]
    (reply,) = replies(lm, **saying(lm, call("light", '{"on": true, "x": 1}'), tools=tools))
    assert calls_of(reply) == [("light", {"on": True})]


def test_a_call_that_is_cut_off_is_no_call(lm):
    options = saying(lm, f"{LIGHT}\n{WALK}", tools=TOOLS)
    (whole,) = replies(lm, **options)
    for length in range(0, len(whole.tokens), 11):
        (cut,) = replies(lm, **options | {"max_tokens": length})
        assert cut.finish_reason == "length"
        assert cut.tool_calls == whole.tool_calls[: cut.text.count("</tool_call>")]
        assert "name" not in cut.content
    exact = saying(lm, LIGHT, **ONE_CALL, max_tokens=len(lm.encode(LIGHT)) + 20)
    exact["max_tokens"] = len(lm.generate(QUESTION, **exact).completions[0].tokens)
    assert replies(lm, **exact)[0].tool_calls == whole.tool_calls[:1]


@pytest.mark.parametrize(
    ("stop", "reasoning", "content", "calls"),
    [
        ("pon", "Once u", "", 0),  # from inside a token
        ("猫", "Once upon", "a time", 0),  # whose bytes are tokens
        ("time!", "Once upon", "a time猫 sit", 1),  # held back, and then let go
        ('"on"', "Once upon", "a time猫 sit", 0),
    ],
)
def test_a_stop_string_is_in_no_part(lm, stop, reasoning, content, calls):
    text = f"<think>Once upon</think>a time猫 sit{LIGHT}"
    (reply,) = replies(lm, **saying(lm, text, tools=TOOLS, stop=stop))
    assert (reply.reasoning, reply.content, len(reply.tool_calls)) == (reasoning, content, calls)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("budget", [0, 5, 9])
def test_speculation_saves_steps_and_changes_nothing(folder, budget):
    thought = {"role": "assistant", "content": f"<think>{'q' * 30}</think>{LIGHT}"}
    options = {**ONE_CALL, "reasoning_effort": "low", "max_reasoning_tokens": budget}
    options |= {"max_tokens": 300, "n": 2, "seed": 0}
    outcomes = []
    for guesses in 0, 6:
        with umbel.load(folder, threads=1) as model:
            spy, messages = Spy(model), [*QUESTION, thought, *QUESTION]
            steered = {"logit_bias": {model.tokenizer.token_for("q"): 30}, "speculate": guesses}
            outcomes.append((model.generate(messages, **options, **steered), len(spy.batches)))
    (plain, steps), (guessed, fewer) = outcomes
    assert guessed == plain
    assert plain.completions[0].reasoning == "q" * budget
    assert fewer < 0.8 * steps


def test_the_next_turn_comes_from_the_cache(folder):
    with umbel.load(folder) as model:
        first = model.generate(QUESTION, **saying(model, f"<think>Hm</think>{WALK}", tools=TOOLS))
        (reply,) = first.completions
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Done"}
        second = model.generate([*QUESTION, reply.message, result], tools=TOOLS, max_tokens=1)
    before = first.prompt_tokens + reply.tokens
    assert second.prompt_tokens[: len(before)] == before
    assert second.cached_tokens == len(before) // 32 * 32 > len(first.prompt_tokens)


def test_each_conversation_of_a_batch_starts_from_its_own_prompt(lm):
    begun = [[*QUESTION, {"role": "assistant", "content": text}] for text in ("<think>So", "So")]
    thinking, answering = lm.generate(begun, continue_final_message=True, max_tokens=5)
    assert thinking.completions[0].reasoning.strip() == thinking.text.strip() != ""
    assert answering.completions[0].content.strip() == answering.text.strip() != ""


def test_other_texts_are_all_content(lm):
    (plain,) = replies(lm, "<think>", max_tokens=9)
    (scored,) = lm.score(QUESTION, ["<think>a"], tools=TOOLS).completions
    for each in plain, scored:
        assert each == replace(each, content=each.text, reasoning="", tool_calls=[])


def test_a_reply_is_parsed_only_when_something_needs_its_parts(lm, monkeypatch):
    pushes, push = [], ReplyParser.push
    monkeypatch.setattr(ReplyParser, "push", lambda *given: pushes.append(1) or push(*given))
    counts = []
    for length in 2, 20:
        lm.generate(QUESTION, max_tokens=length, never_end=True)
        counts.append(len(pushes))
        pushes.clear()
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("Hi", {"tools": TOOLS}, "tools is for a chat"),
        ([QUESTION, [5, 6]], {"max_reasoning_tokens": 0}, "Prompt 1: max_reasoning_tokens is for"),
        (
            QUESTION,
            {"tools": [*TOOLS, {"name": "f", "parameters": {"$ref": "#/x"}}]},
            "tools has f, ",
        ),
        (QUESTION, {"tools": TOOLS, "regex": "("}, "^regex cannot be used"),
        (
            QUESTION,
            {**ONE_CALL, "min_tokens": 290, "max_tokens": 300},
            "min_tokens and tools|tools and min",
        ),
    ],
)
def test_refusals(lm, prompt, options, words):
    with pytest.raises(umbel.OptionError, match=words):
        lm.generate(prompt, **options)


def test_the_command_line(lm, folder, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    options = {**ONE_CALL, "reasoning_effort": "low", "max_reasoning_tokens": 3, "max_tokens": 300}
    options["logit_bias"] = {lm.tokenizer.token_for("q"): 30, tiny.EOS: -9}
    flags = ["-m", folder, "--tools", tmp_path / "tools.json", "--no-parallel-tool-calls"]
    for name in options.keys() - {"tools", "parallel_tool_calls"}:
        flags += [f"--{name}", json.dumps(options[name]).strip('"')]
    (first,) = lm.generate(QUESTION, **options).completions
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Done"}
    (second,) = lm.generate([*QUESTION, first.message, result], **options).completions

    def printed(*arguments, **settings):
        out, err = run([sys.executable, "-m", "umbel"], *arguments, *flags, **settings)
        return [umbel.ToolCall(**json.loads(line)) for line in out.splitlines()], err

    assert printed("generate", "--chat", "Hi") == (first.tool_calls, "")
    calls, err = printed("chat", stdin=b"Hi\nDone\n")
    assert calls == first.tool_calls + second.tool_calls
    assert err.startswith(f"qqq\nType the result of {calls[0].name}")
