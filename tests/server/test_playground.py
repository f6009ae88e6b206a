"""The page in Chromium. All the tests share one tab and one server."""

import json
import math
import re
from functools import partial
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

import umbel
from tests.server.browsing import (
    CHROMIUM,
    FRUGAL,
    KEY,
    MARKUP,
    NARROW,
    OFFLINE,
    PROMPT,
    SMALL,
    WIDE,
    clipboard,
    fill,
    follow,
    fragment,
    grow,
    link,
    notes,
    paused,
    pick,
    reset,
    saved,
    settle,
    shown,
    spelled,
    start,
    unlock,
    write_model,
)
from tests.server.serving import in_thread, until
from tests.support import tiny

GROW = "/playground/grow"
SAMPLING = {"temperature": 0.7, "top_p": 0.9}  # as the form starts

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with umbel.load(write_model(tmp_path_factory.mktemp("words")), threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def site(model):
    with in_thread(model, name=MARKUP, api_key=KEY) as site:
        site.send = partial(site.send, headers={"authorization": f"Bearer {KEY}"})
        yield site


@pytest.fixture(scope="module")
def tab(site):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE + FRUGAL)
        tab = browser.new_page(viewport=SMALL, permissions=["clipboard-read", "clipboard-write"])
        tab.set_default_timeout(120_000)
        tab.problems, tab.requests = [], []
        tab.on("pageerror", lambda error: tab.problems.append(error))
        tab.on("request", lambda request: tab.requests.append(request.url))
        # What the content policy stops is a fault of the page's own.
        tab.on("console", lambda m: "Content Security" in m.text and tab.problems.append(m.text))
        tab.goto(site.url)
        unlock(tab)
        yield tab


@pytest.fixture
def page(tab, site):
    tab.problems.clear()
    tab.requests.clear()
    tab.unroute_all()
    tab.set_viewport_size(SMALL)
    reset(tab)
    yield tab
    assert not tab.problems
    assert all(url.startswith(site.url) for url in tab.requests)


def alert(page):
    return page.get_by_role("alert")


def ranked(page):
    """The ends by rank, each with its score."""
    found = ((re.match(r"#(\d+) · [a-z ]+ (\S+)", n), path) for path, n in notes(page).items())
    ends = sorted((int(m[1]), path, float(m[2].replace("−", "-"))) for m, path in found)  # noqa: RUF001
    assert [rank for rank, *_ in ends] == list(range(1, len(ends) + 1))
    return [(path, score) for _, path, score in ends]


def scored(model, completions):
    return [(*spelled(model, [c]), pytest.approx(c.score, rel=1e-3)) for c in completions]


def test_the_first_screen_is_plain(page):
    fields = page.locator("input:visible, select:visible, textarea:visible")
    assert set(fields.evaluate_all("fields => fields.map((field) => field.name)")) == {
        *("prompt", "method", "n", "max_tokens", "temperature", "top_p", "seed", "chat")
    }
    assert page.locator("button:visible:not(#examples *)").all_inner_texts() == ["Grow", "More"]


def test_samples_share_their_tokens_until_they_part(page, model):
    options = {"n": 8, "max_tokens": 6, "temperature": 0.4, "top_p": 0.9, "seed": 1}
    grow(page, **options)
    completions = model.generate(PROMPT, **options).completions
    paths = spelled(model, completions)
    prefixes = {path[: i + 1] for path in paths for i in range(len(path))}
    assert shown(page) == paths
    assert page.locator(".token").count() == len(prefixes) < sum(map(len, paths))
    assert page.locator("#tree path").count() == page.locator(".branch").count() - 1
    tints = page.locator(".token").evaluate_all(
        "tokens => tokens.map((t) => getComputedStyle(t).backgroundColor)"
    )
    assert len(set(tints)) > 5


@pytest.mark.parametrize("by", ["mouse", "keyboard"])
def test_a_branch_grows_from_an_alternative(page, model, by):
    grow(page, n=1, max_tokens=5, temperature=0)
    (first,) = model.generate(PROMPT, max_tokens=5, top_logprobs=6).completions
    tokens, options = page.locator(".token"), page.locator(".option")
    if by == "mouse":
        tokens.nth(2).click()
    else:
        page.focus("#more")
        for key in "Tab", "End", "Home", "ArrowRight", "ArrowRight", "Enter", "Escape":
            page.keyboard.press(key)
        expect(tokens.nth(2)).to_be_focused()
        page.keyboard.press("Enter")
    texts = [a.text.replace(" ", "␣") for a in first.top_logprobs[2]]
    assert options.locator("bdi").all_text_contents() == texts
    if by == "mouse":
        options.nth(1).click()
    else:
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
    settle(page)
    path = [*first.tokens[:2], first.top_logprobs[2][1].id]
    second = model.generate(model.encode(PROMPT) + path, max_tokens=5).completions
    assert shown(page) == spelled(model, [first]) | spelled(model, second, path)
    expect(page.locator(".picked")).to_be_focused()
    page.keyboard.press("ArrowUp")
    expect(tokens.nth(2)).to_be_focused()


# A tree is never lost.


def test_a_reload_and_a_link_bring_back_the_prompt_options_key_and_tree(page):
    grow(page, " w3 猫\n#&%", n=3, max_tokens=4, top_k=9, seed=7)
    fill(page, max_tokens=2, temperature=1.5, seed="")
    pick(page, 1, 4)
    pick(page, -1, 3)
    tree, seed, address = notes(page), page.inner_text("#seed"), link(page)
    assert len(tree) > 3
    assert address == page.url
    fill(page, prompt="not yet grown")
    page.reload()
    settle(page)
    assert (notes(page), page.inner_text("#seed")) == (tree, seed)
    assert page.locator(".picked").count() == 2
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(page.get_by_label("Prompt")).to_have_value("not yet grown")

    follow(page, address)
    assert notes(page) == tree
    expect(page.get_by_label("Prompt")).to_have_value(" w3 猫\n#&%")
    expect(page.get_by_label("Top-k")).to_have_value("9")
    expect(page.get_by_label("Seed")).to_have_value(seed.removeprefix("seed "))
    assert not any("?" in url for url in page.requests)  # which a server would log


def test_back_leads_to_the_tree_before(page):
    grow(page, n=2, max_tokens=3)
    pick(page, 0, 5)
    first, _ = notes(page), link(page)
    grow(page, " w7")
    second, _ = notes(page), link(page)
    for move, prompt, tree in (page.go_back, PROMPT, first), (page.go_forward, " w7", second):
        move()
        expect(page.locator(".excerpt")).to_have_text(prompt)
        settle(page)
        assert notes(page) == tree


def test_a_bad_address_gets_a_clear_message(page, site, model):
    plan = {"path": [], "options": {"n": "2", "max_tokens": "3", "seed": "5"}}
    recipe = {"model": MARKUP, "setting": {"prompt": PROMPT}, "plans": [plan]}
    whole = fragment(recipe)
    follow(page, f"{site.url}/{whole}")  # as version 1 has it
    tree = spelled(model, model.generate(PROMPT, n=2, max_tokens=3, seed=5, **SAMPLING).completions)
    assert shown(page) == tree

    def with_options(**options):
        return fragment(recipe | {"plans": [plan | {"options": options}]})

    damaged = [whole[:-3], whole[:30] + whole[30:50].swapcase() + whole[50:], "#top", "#v1.%"]
    damaged += map(fragment, [None, [], recipe | {"plans": []}, recipe | {"plans": [plan] * 2}])
    damaged += [fragment(recipe | {"setting": {"prompt": 5}}), with_options(n="99999")]
    damaged += [with_options(method="x"), with_options(format="x"), with_options(ignore_eos=True)]
    large = [fragment(recipe | {"setting": {"prompt": "a" * 10**6}}), "#v1." + "A" * 800_000]
    large += [fragment(recipe | {"plans": [plan] * 1001})]
    cases = {"damaged or cut short": damaged, "too large": large, "version 2": ["#v2.abc"]}
    page.requests.clear()
    for message, fragments in cases.items():
        for each in fragments:
            script = "(f) => { document.querySelector('#error').textContent = ''; location = f }"
            page.evaluate(script, each)
            expect(alert(page)).to_contain_text(message)
    assert shown(page) == tree
    assert not any(GROW in url for url in page.requests)


def test_a_tree_from_another_model_says_so(page, site):
    plans = [{"path": path, "options": {"n": "1", "max_tokens": "2"}} for path in ([], [0, 0, 0])]
    recipe = {"model": "other", "setting": {"prompt": PROMPT}, "plans": plans[:1]}
    follow(page, f"{site.url}/{fragment(recipe)}")
    expect(alert(page)).to_contain_text("grew from other, which this server lacks")
    page.goto(f"{site.url}/{fragment(recipe | {'model': MARKUP, 'plans': plans})}")
    expect(alert(page)).to_contain_text("1 branch could not grow")


def test_the_seed_is_shown_from_the_start_and_stays(page, model, site):
    left = site.metric("umbel_requests_total", status="499")
    with paused(model, 0):
        start(page, n=2, max_tokens=3)
        expect(page.locator("#seed")).to_be_visible()
        seed = page.inner_text("#seed")
    settle(page)
    options = {"n": 2, "max_tokens": 3, "seed": int(seed.removeprefix("seed "))}
    assert shown(page) == spelled(model, model.generate(PROMPT, **options, **SAMPLING).completions)
    pick(page, 0, 5)
    assert page.inner_text("#seed") == seed
    tree = notes(page)
    follow(page, link(page))
    assert (notes(page), page.inner_text("#seed")) == (tree, seed)
    fill(page, seed="")
    page.click("#seed")
    expect(page.get_by_label("Seed")).to_have_value(str(options["seed"]))

    with paused(model, 2) as spy:
        start(page, max_tokens=24, seed=str(2**53 - 1))
        expect(page.locator(".token")).to_have_count(4)
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("status")).to_have_text("Stopped")
        until(lambda: site.metric("umbel_requests_total", status="499") > left)
        assert spy.settled_pages().held == 0
    assert page.inner_text("#seed") == f"seed {2**53 - 1}"
    assert page.get_by_label("Seed").evaluate("box => box.scrollWidth <= box.clientWidth")
    tree = notes(page)
    follow(page, link(page))
    assert notes(page) == tree  # and no further


def test_failures_leave_the_tree_and_are_in_the_pages_own_words(page):
    grow(page, n=2, max_tokens=3, seed=1)
    tree, address = notes(page), link(page)
    for options, message in (
        (
            {"prompt": " w1" * 400},
            "The text has 400 tokens, and this model reads at most 320 tokens. Shorten it.",
        ),
        (
            {"prompt": " w1" * 40_000},
            "The text is too long, and this model reads at most 320 tokens. Shorten it.",
        ),
        ({"repetition_penalty": 0}, re.compile(r"^Repetition penalty should be greater than")),
        (
            {"repetition_penalty": "", "format": "regex", "regex": "(a"},
            re.compile(r"^The regex cannot be used: .*unclosed group"),
        ),
    ):
        grow(page, **options, seed=2)
        expect(alert(page)).to_have_text(message)
    fill(page, format="any")
    for answer, message in (
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "A proxy in front"),
        (lambda route: route.fulfill(body=""), "closed the connection"),
        (lambda route: route.abort(), "did not answer"),
    ):
        page.route(f"**{GROW}", answer)
        grow(page)
        expect(alert(page)).to_contain_text(message)
    pick(page, 0, 5)
    expect(alert(page)).to_be_visible()
    assert (notes(page), page.inner_text("#seed"), link(page)) == (tree, "seed 1", address)


def test_json_has_the_whole_tree(page, model):
    grow(page, method="beams", n=3, max_tokens=4)
    data = json.loads(saved(page, "JSON"))
    (request,) = data["requests"]
    completions = model.generate(data["prompt"], **request["options"]).completions
    assert (data["version"], data["model"], len(completions)) == (1, MARKUP, 3)
    assert any(node["dropped"] for node in data["nodes"])
    for rank, (end, completion) in enumerate(zip(data["ends"], completions, strict=True), 1):
        assert (end["rank"], end["text"]) == (rank, completion.text)
        assert end["score"] == pytest.approx(completion.score)
        nodes = [data["nodes"][end["node"]]]
        while nodes[0]["parent"] is not None:
            nodes.insert(0, data["nodes"][nodes[0]["parent"]])
        assert [node["id"] for node in nodes] == end["tokens"] == completion.tokens
        assert [node["logprob"] for node in nodes] == completion.logprobs
        tops = [[each.id for each in top] for top in completion.top_logprobs]
        assert [[each["id"] for each in node["alternatives"]] for node in nodes] == tops


# Beams.


def test_beams_end_as_the_best_and_can_show_the_dropped(page, model):
    page.get_by_label("Beams", exact=True).check()
    grow(page, n=4, max_tokens=7)
    best = model.beam_search(PROMPT, width=4, n=4, max_tokens=7).completions
    assert ranked(page) == scored(model, best)
    page.get_by_label("Show dropped beams").check()
    assert shown(page) > spelled(model, best)
    assert all("score" in note for note in notes(page).values())


def test_the_winner_is_marked_and_in_view(page, model):
    page.set_viewport_size(WIDE)
    for width, tokens in (8, 8), (16, 20):  # in columns, and as an outline
        grow(page, method="beams", n=width, max_tokens=tokens)
        expect(page.locator(".note.best")).to_be_in_viewport(ratio=1)
        expect(page.locator(".note.best")).to_contain_text("#1 ·")
        assert page.locator("#canvas").evaluate("e => e.scrollWidth <= e.clientWidth")
        winner = model.beam_search(PROMPT, width=width, max_tokens=tokens).completions
        assert {next(iter(notes(page)))} == spelled(model, winner)  # at the top
        assert page.locator("#tree path.best").count() > 0


def test_the_form_matches_the_method_after_back(page, site):
    page.get_by_label("Beams", exact=True).check()
    page.goto(f"{site.url}/playground/icon.svg")
    page.go_back()
    expect(page.get_by_label("Beams", exact=True)).to_be_checked()
    expect(page.get_by_label("Temperature")).to_be_hidden()
    with page.expect_request(f"**{GROW}") as request:
        grow(page, n=3, max_tokens=3)
    assert not request.value.post_data_json.keys() & {"temperature", "top_p", "seed"}


def test_every_end_has_a_score_with_significant_digits(page, model):
    def check(count):
        ends = ranked(page)
        paths = [list(map(model.tokenizer.token_for, path)) for path, _ in ends]
        wholes = model.score(PROMPT, paths).completions
        scores = [c.score / len(c.tokens) ** 3 for c in wholes]
        assert [score for _, score in ends] == pytest.approx(scores, rel=1e-3)
        assert (len(ends), scores) == (count, sorted(scores, reverse=True))

    grow(page, method="beams", n=3, max_tokens=30, length_penalty=3)
    assert -0.005 < ranked(page)[0][1] < 0
    check(3)
    pick(page, 0, 5)
    check(4)
    with paused(model, 3):
        start(page)
        until(lambda: [len(path) for path in shown(page)] == [3] * 3)
        page.keyboard.press("Escape")
        settle(page)
    check(3)
    tree = notes(page)
    follow(page, link(page))
    assert notes(page) == tree


def test_diverse_and_stochastic_beams(page, model):
    size = {"n": 4, "max_tokens": 4}
    for search, fields, options in (
        ("diverse", {"diversity": 2}, {"groups": 4}),
        ("diverse", {"groups": 2}, {"diversity": 2}),
        ("stochastic", {"seed": 3}, SAMPLING),
    ):
        grow(page, method="beams", search=search, **size, **fields)
        found = model.beam_search(PROMPT, width=4, **size, **fields, **options).completions
        assert shown(page) == spelled(model, found)
        scores = [score for _, score in ranked(page)]
        assert scores == sorted(scores, reverse=True)
    for fields, name, message in (
        ({"temperature": 0}, "temperature", "need a temperature"),
        ({"search": "diverse", "groups": 3}, "groups", "must divide"),
    ):
        start(page, **fields)
        assert message in page.locator(f"[name={name}]:focus").evaluate("f => f.validationMessage")


# Formats, scores and chats.


def test_formats_hold(page, model):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    options = {"n": 3, "max_tokens": 40, "seed": 1}
    page.click("#more")
    for name, text, value in (
        ("regex", "( w[0-9]){3}", "( w[0-9]){3}"),
        ("choices", " w10 w3\n\n w5\n", [" w10 w3", " w5"]),
        ("json_schema", json.dumps(schema), schema),
    ):
        page.get_by_label("Format").select_option(name)
        page.locator(f"[name={name}]").fill(text)
        grow(page, **options)
        completions = model.generate(PROMPT, **options, **SAMPLING, **{name: value}).completions
        assert shown(page) == spelled(model, completions)
    grow(page, max_tokens=2)
    assert all("out of tokens" in note for note in notes(page).values())
    start(page, json_schema="{a}")
    assert "not JSON" in page.locator(":focus").evaluate("f => f.validationMessage")


@pytest.mark.parametrize("method", ["samples", "beams"])
def test_a_branch_goes_on_in_its_format(page, method):
    pattern = "( w[0-9][0-9]){4}"
    grow(page, method=method, n=2, max_tokens=30, top_logprobs=20, format="regex", regex=pattern)
    page.locator(".token").first.dispatch_event("click")
    texts = page.locator(".option bdi").all_text_contents()
    page.keyboard.press("Escape")
    before = shown(page)
    pick(page, 0, next(i for i, text in enumerate(texts) if text[0] not in "␣<"))
    expect(alert(page)).to_contain_text("The format does not allow that token there")
    assert shown(page) == before
    firsts = {path[0].replace(" ", "␣") for path in before}
    pick(page, 0, next(i for i, t in enumerate(texts) if re.match(r"␣w\d", t) and t not in firsts))
    (path,) = shown(page) - before
    assert re.fullmatch(f"{pattern}</s>", "".join(path))


def test_continuations_are_scored_and_can_be_grown_from(page, model):
    texts = ["w3", "w3 w4", "w50"]
    grow(page, " w1 ", method="score", continuations="\n".join(texts))
    completions = sorted(model.score(" w1 ", texts).completions, key=lambda c: -c.score)
    assert ranked(page) == scored(model, completions)
    assert page.text_content(".excerpt") == " w1"  # the space is the continuations'
    share = math.exp(completions[0].score) / sum(math.exp(c.score) for c in completions)
    expect(page.locator(".note.best")).to_contain_text(f"share {share:.0%}")
    pick(page, 0, 0)
    (likeliest,) = model.generate(" w1", max_tokens=1).completions
    assert ranked(page)[:1] == scored(model, [likeliest])
    fill(page, method="samples", temperature=0, max_tokens=3)
    pick(page, 0, 0)
    assert shown(page) > spelled(model, model.generate(" w1", max_tokens=4).completions)


def test_a_system_message(page, model):
    expect(page.get_by_label("System message")).to_be_hidden()
    page.get_by_label("As a chat turn").check()
    page.get_by_label("System message").fill("Be <s> brief.")
    options = {"n": 2, "max_tokens": 5, "seed": 1}
    grow(page, **options)
    messages = [{"role": "system", "content": "Be <s> brief."}, {"role": "user", "content": PROMPT}]
    tree = spelled(model, model.generate(messages, **options, **SAMPLING).completions)
    assert shown(page) == tree
    follow(page, link(page))
    assert shown(page) == tree


@pytest.mark.filterwarnings("ignore:The prompt ends in a space")
def test_healing_spells_the_last_token_again(page, model):
    grow(page, " w1 ", n=3, max_tokens=3, seed=1)
    expect(page.get_by_role("status")).to_contain_text("try “Heal the last token”")
    page.click("#more")
    page.get_by_label("Heal the last token").check()
    options = {"n": 3, "max_tokens": 3, "token_healing": True}
    for prompt, kept, fields, search in (
        (" w1 w", " w1", {"seed": 1}, {"seed": 1, **SAMPLING}),
        (" w", "", {"seed": 1}, {"seed": 1, **SAMPLING}),  # which leaves only BOS
        (" w1 ", " w1", {"method": "beams"}, {"width": 3}),
    ):
        grow(page, prompt, **fields)
        completions = model.generate(prompt, **options, **search).completions
        assert shown(page) == spelled(model, completions)
        assert page.text_content(".excerpt") == kept
        data = json.loads(saved(page, "JSON"))
        assert kept + data["overlap"] == data["prompt"] == prompt
        assert {kept + end["text"] for end in data["ends"]} == {
            prompt + c.text for c in completions
        }
    expect(page.get_by_role("status")).not_to_contain_text("Heal")

    best, before = completions[0], shown(page)
    pick(page, 1, 5)
    alternative = model.generate(model.encode(kept) + best.tokens[:1], max_tokens=1, top_logprobs=6)
    path = [best.tokens[0], alternative.completions[0].top_logprobs[0][5].id]
    branch = model.beam_search(model.encode(kept) + path, width=3, max_tokens=3).completions
    assert shown(page) == before | spelled(model, branch, path)
    tree = notes(page)
    follow(page, link(page))
    assert notes(page) == tree
    expect(page.get_by_label("Heal the last token")).to_be_checked()


def test_a_format_follows_the_healed_token(page, model):
    options = {"n": 1, "max_tokens": 30, "temperature": 0, "token_healing": True}
    pattern = "[0-9]{2}( w[0-9]{2}){2}"
    grow(page, " w1 w", **options, top_logprobs=20, format="regex", regex=pattern)
    (first,) = model.generate(" w1 w", **options, top_logprobs=20, regex=pattern).completions
    assert shown(page) == spelled(model, [first])
    fits = [a.id != first.tokens[1] and re.match(r" w\d", a.text) for a in first.top_logprobs[1]]
    pick(page, 1, next(index for index, match in enumerate(fits) if match))
    (path,) = shown(page) - spelled(model, [first])
    assert re.fullmatch(f" w{pattern}</s>", "".join(path))


@pytest.fixture
def adapter(page, model, tmp_path):
    """Its name. It has its own chat template, and ends a text at what it would say second."""
    name, folder = "team/<b>poet", tiny.write_lora(tmp_path)
    model.load_adapter(folder, name)
    (plain,) = model.generate(PROMPT, adapter=name, max_tokens=2).completions
    model.unload_adapter(name)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": plain.tokens[1]}))
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages[0].content }}?"}')
    model.load_adapter(folder, name)
    page.reload()
    yield name
    model.unload_adapter(name, wait=True)
    page.goto(page.url.partition("#")[0])


def test_a_served_adapter_grows_scores_and_is_in_the_link(page, model, adapter):
    page.get_by_label("Adapter").select_option(adapter)
    grow(page, n=1, max_tokens=4, temperature=0)
    (first,) = model.generate(PROMPT, adapter=adapter, max_tokens=4, top_logprobs=6).completions
    tree = spelled(model, [first])
    assert shown(page) == tree != spelled(model, model.generate(PROMPT, max_tokens=4).completions)
    pick(page, 1, 0)  # the adapter's own end token, after which nothing grows
    assert shown(page) == tree

    page.get_by_label("Adapter").select_option("")  # a tree keeps its own, and says so
    pick(page, 0, 5)
    path = [first.top_logprobs[0][5].id]
    branch = model.generate(model.encode(PROMPT) + path, adapter=adapter, max_tokens=4)
    tree |= spelled(model, branch.completions, path)
    assert shown(page) == tree
    expect(page.locator("#model")).to_have_text(f"{MARKUP} + {adapter}")
    follow(page, link(page))
    assert shown(page) == tree
    page.reload()
    settle(page)
    assert shown(page) == tree
    expect(page.get_by_label("Adapter")).to_have_value(adapter)
    assert json.loads(saved(page, "JSON"))["model"] == adapter

    grow(page, chat=True, method="score", continuations=" w3\n w4")
    scores = model.score(f"{PROMPT}?", [" w3", " w4"], adapter=adapter).completions
    assert ranked(page) == scored(model, sorted(scores, key=lambda c: -c.score))
    grow(page, adapter="")
    expect(page.locator("#model")).to_have_text(MARKUP)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"system": "Be brief."}, "system"),
        ({"path": [-1], "regex": "a"}, "path"),
        ({"path": [5], "continuations": ["a"]}, "path"),
        ({"path": [9], "regex": "a", "max_tokens": -1}, "max_tokens"),
        ({"continuations": ["a"] * 257}, "continuations"),
        ({"continuations": ["a" * 8193]}, "continuations"),
    ],
)
def test_the_endpoint_refuses_by_name(site, fields, param):
    reply = site.ask(GROW, {"prompt": PROMPT} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


# Text.


def test_code_spaces_and_japanese_are_readable_and_copy_as_they_are(page):
    # The form takes a continuation to a line, so one with line breaks goes in on the way.
    def with_text(route):
        body = route.request.post_data_json | {"continuations": [text]}
        route.continue_(post_data=json.dumps(body))

    text = "if a:  \n\t猫猫 = 1\n    b\x01 "
    page.route(f"**{GROW}", with_text)
    grow(page, "x =\n", method="score", continuations="a")
    page.locator(".leaf > .run").select_text()
    page.keyboard.press("Control+C")
    assert clipboard(page) == "\n" + text
    tops = page.locator(".token").evaluate_all(
        "tokens => Object.fromEntries(tokens.map((t) => [t.textContent, t.offsetTop]))"
    )
    assert tops["i"] == tops[":"] < tops["猫"] == tops["1"] < tops["b"]
    signs = page.locator(".token .unseen").evaluate_all(
        "spans => spans.map((s) => getComputedStyle(s, '::before').content.match(/\"(.)\"/)?.[1])"
    )
    assert "".join(filter(None, signs)) == "↵··↵⇥↵····␁·"
    first, second = (cat.bounding_box() for cat in page.locator(".token", has_text="猫").all())
    assert second["x"] - first["x"] - first["width"] < 2  # nothing comes between characters

    page.evaluate("getSelection().empty()")
    page.locator(".token.piece").nth(1).click()
    expect(page.locator(".option[aria-current=true] bdi")).to_have_text(r"\xe7\x8c")
    page.keyboard.press("Escape")
    page.locator(".token").last.click()
    page.get_by_role("button", name="Copy the text").click()
    expect(page.locator("#toast")).to_have_text("Copied the text")
    assert clipboard(page) == "x =\n" + text


def test_alternatives_never_look_alike(page):
    texts = ["w", " w", "w ", "\u00a0w", "w\u200b", "\n", "\r\n", " " * 7, " " * 8, "", "a", "a"]
    top = [{"id": i, "bytes": list(t.encode()), "logprob": -1 - i} for i, t in enumerate(texts)]
    steps = [{"branch": i, "parent": None, "tokens": [top[i] | {"top": top}]} for i in range(2)]
    opening = {"continues": True, "overlap": "", "adds_space": False}
    body = f"data: {json.dumps({'opening': opening, 'steps': steps})}\n\ndata: [DONE]\n\n"
    page.route(f"**{GROW}", lambda route: route.fulfill(body=body))
    grow(page)
    assert page.locator(".twin").all_text_contents() == [" w"]
    page.locator(".token").first.click()
    assert page.locator(".option bdi").all_text_contents() == [
        *("w", "␣w", "w␣", r"\u00a0w", r"w\u200b", "↵", r"\r↵", "␣\xd77", "␣\xd78"),
        *(" id 9", "a id 10", "a id 11"),
    ]


def test_a_character_belongs_to_the_token_that_completes_it(page):
    script = """async (pieces) => {
        const { Node } = await import("./playground/tree.js");
        const last = pieces.reduce((node, bytes, id) => node.grow({ id, bytes }), new Node());
        return last.path.map((node) => node.text);
    }"""
    data = list("a🦉é".encode())
    assert page.evaluate(script, [data[:2], data[2:4], data[4:6], data[6:]]) == ["a", "", "🦉", "é"]


def test_markup_stays_text_in_the_page_and_its_files(page, site):
    assert "default-src 'self'" in site.ask("/").headers["content-security-policy"]
    expect(page.locator("#model")).to_have_text(MARKUP)
    grow(page, f"{MARKUP}\x01", method="score", continuations=f"{MARKUP}\x01猫")
    data, picture = json.loads(saved(page, "JSON")), ElementTree.fromstring(saved(page, "SVG"))
    page.locator(".token").first.dispatch_event("click")
    for part in ".excerpt", ".token", ".option[aria-current=true]":
        assert MARKUP in page.locator(part).first.text_content().replace("␣", " ")
    assert page.locator("body script, img:not([src$='icon.svg'])").count() == 0
    assert page.evaluate("window.ran") is None
    assert (data["prompt"], data["ends"][0]["text"]) == (f"{MARKUP}\x01", f"{MARKUP}\x01猫")
    tags = {each.tag.removeprefix("{http://www.w3.org/2000/svg}") for each in picture.iter()}
    assert tags == {"svg", "title", "g", "rect", "path", "text"}
    text = "".join(each.text for each in picture.findall(".//{*}text"))
    assert text.startswith(f"{MARKUP}␁{MARKUP}␁猫#1")


def test_the_svg_has_every_token_in_a_place_of_its_own(page):
    grow(page, n=6, max_tokens=30, temperature=0.4, seed=1)
    picture = ElementTree.fromstring(saved(page, "SVG"))
    cells = [g for g in picture.findall(".//{*}g[{*}title]") if g.find("{*}rect") is not None]
    signs = str.maketrans("\n\t\x01", "↵⇥␁")
    texts = [text.translate(signs) for text in page.locator(".token").all_text_contents()]
    assert [cell.findtext("{*}text") for cell in cells] == texts
    assert len(picture.findall(".//{*}path")) == page.locator("#tree path").count()
    names = "x", "y", "width", "height"
    boxes = [[float(cell.find("{*}rect").get(name)) for name in names] for cell in cells]
    for index, (x, y, w, h) in enumerate(boxes):
        assert x + w < float(picture.get("width"))
        assert y + h < float(picture.get("height"))
        for x2, y2, w2, h2 in boxes[:index]:
            assert x >= x2 + w2 or x2 >= x + w or y >= y2 + h2 or y2 >= y + h


# Screens and keys.


def test_a_narrow_screen_keeps_errors_and_stop_in_view(page, model):
    page.set_viewport_size(NARROW)
    grow(page, n=16, seed=1)
    page.locator(".token").last.click()
    assert page.evaluate("scrollY") > NARROW["height"] / 2
    expect(page.get_by_role("dialog")).to_be_in_viewport(ratio=1)
    for part in "html", "#canvas":
        assert page.locator(part).evaluate("e => e.scrollWidth") <= NARROW["width"]
    with paused(model, 0):
        page.locator(".option").nth(3).click()
        expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    settle(page)
    grow(page, " w1" * 400)
    expect(alert(page)).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > NARROW["height"] / 2


def test_the_page_and_its_picture_follow_the_theme(page):
    grow(page, n=1, max_tokens=1)
    colours = set()
    for scheme in "dark", "light":
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor").replace(" ", "")
        assert ElementTree.fromstring(saved(page, "SVG")).find("{*}rect").get("fill") == colour
        colours.add(colour)
    assert len(colours) == 2


def test_ctrl_enter_grows_from_within_the_tree(page):
    grow(page, n=2, max_tokens=2)
    for prompt, keys in (" w8", []), (" w9", ["Enter"]):  # also from a token's alternatives
        page.locator(".token").first.focus()
        fill(page, prompt=prompt)
        for key in [*keys, "Control+Enter"]:
            page.keyboard.press(key)
        expect(page.locator(".excerpt")).to_have_text(prompt)
        settle(page)
        expect(page.locator(".token:focus")).to_have_count(1)
        assert page.locator(".picked, dialog[open]").count() == 0


def test_a_link_waits_for_the_key_which_only_the_tab_keeps(page):
    grow(page, n=2, max_tokens=2)
    tree, address = notes(page), link(page)
    assert page.evaluate("localStorage.length + document.cookie.length") == 0
    page.evaluate("sessionStorage.clear()")
    page.reload()
    unlock(page, "wrong")
    expect(alert(page)).to_have_text("That is not this server's key.")
    unlock(page)
    settle(page)
    expect(alert(page)).to_be_hidden()
    assert (notes(page), page.url) == (tree, address)
