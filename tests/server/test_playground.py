"""The page in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer, models

import umbel
from tests.server.serving import in_process, in_thread, until
from tests.support import tiny
from tests.support.spy import Spy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
OFFLINE += ["--disable-quic", "--no-first-run", "--disable-gpu"]
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;</span>'
# The tokens from the root to each end of the tree, as the page nests them.
PATHS = """() => [...document.querySelectorAll(".leaf")].map((leaf) => {
    const tokens = [];
    for (let branch = leaf; branch; branch = branch.parentElement.closest(".branch")) {
        const own = branch.querySelectorAll(":scope > .run > .token");
        tokens.unshift(...[...own].map((token) => token.textContent));
    }
    return tokens;
})"""
WORDS = [f" w{i}" for i in range(tiny.VOCAB - 3)]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
expect.set_options(timeout=60_000)


def write_model(folder, words):
    """Each token is a whole word, so that a test can read the page."""

    def tokenizer():
        inner = Tokenizer(models.WordLevel({"<s>": 0}, "<s>"))
        inner.add_special_tokens(tiny.SPECIALS)
        inner.add_tokens(words)
        return inner.to_str()

    return tiny.write_llama(folder, tokenizer)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with umbel.load(write_model(tmp_path_factory.mktemp("words"), WORDS), threads=1) as model:
        yield model


@contextmanager
def visit(browser, site, **settings):
    problems, requests = [], []
    with browser.new_context(**settings) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(site.url)
        yield page
    assert not problems
    assert all(url.startswith(site.url) for url in requests)


@pytest.fixture
def page(browser, model):
    with in_thread(model) as site, visit(browser, site) as page:
        page.site = site
        yield page


def settle(page):
    expect(page.locator("#tree")).to_have_attribute("aria-busy", "false")


def start(page, prompt=" w1 w2", **options):
    for name, value in {"prompt": prompt, **options}.items():
        page.fill(f"[name={name}]", str(value))
    page.press("[name=prompt]", "Control+Enter")


def grow(page, *arguments, **options):
    start(page, *arguments, **options)
    settle(page)


def spelled(model, completions, before=()):
    paths = ([*before, *c.tokens, *[c.end_token] * (c.end_token is not None)] for c in completions)
    return {tuple(map(model.tokenizer.token_text, path)) for path in paths}


def shown(page):
    return set(map(tuple, page.evaluate(PATHS)))


def test_samples_share_their_tokens_until_they_part(page, model):
    options = {"n": 8, "max_tokens": 6, "temperature": 0.4, "top_p": 0.9, "seed": 1}
    grow(page, **options)
    completions = model.generate(" w1 w2", **options).completions
    paths = spelled(model, completions)
    prefixes = {path[: i + 1] for path in paths for i in range(len(path))}
    assert shown(page) == paths
    assert page.locator(".token").count() == len(prefixes) < sum(map(len, paths))
    assert page.locator("#tree path").count() == page.locator(".branch").count() - 1
    tints = page.locator(".token").evaluate_all(
        "tokens => tokens.map((t) => getComputedStyle(t).backgroundColor)"
    )
    assert len(set(tints)) > 5


def test_beams_end_as_the_best_and_can_show_the_dropped(page, model):
    page.get_by_label("Beams", exact=True).check()
    grow(page, n=4, max_tokens=7)
    best = spelled(model, model.beam_search(" w1 w2", width=4, n=4, max_tokens=7).completions)
    assert shown(page) == best
    assert sorted(note[:2] for note in page.locator(".note").all_inner_texts()) == [
        f"#{rank}" for rank in range(1, 5)
    ]
    page.get_by_label("Show dropped beams").check()
    assert shown(page) > best


@pytest.mark.parametrize("by", ["mouse", "keyboard"])
def test_a_branch_grows_from_an_alternative(page, model, by):
    grow(page, n=1, max_tokens=5, temperature=0)
    (first,) = model.generate(" w1 w2", max_tokens=5, top_logprobs=6).completions
    tokens, options = page.locator(".token"), page.locator(".option")
    if by == "mouse":
        tokens.nth(2).click()
    else:
        page.focus("#more")
        for key in "Tab", "End", "Home", "ArrowRight", "ArrowRight", "Enter", "Escape":
            page.keyboard.press(key)
        expect(tokens.nth(2)).to_be_focused()
        page.keyboard.press("Enter")
    assert options.locator("bdi").all_text_contents() == [a.text for a in first.top_logprobs[2]]
    if by == "mouse":
        options.nth(1).click()
    else:
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
    settle(page)
    path = [*first.tokens[:2], first.top_logprobs[2][1].id]
    second = model.generate(model.encode(" w1 w2") + path, max_tokens=5).completions
    assert shown(page) == spelled(model, [first]) | spelled(model, second, path)
    expect(page.locator(".picked")).to_be_focused()
    page.keyboard.press("ArrowUp")
    expect(tokens.nth(2)).to_be_focused()


def test_tokens_appear_as_they_grow_and_stop_frees_the_engine(page, model):
    runner, spy = model._thread.engine.runner, Spy(model, pause_after=2)
    start(page, n=1, temperature=0)
    expect(page.locator(".token").first).to_be_visible()
    assert spy.paused.wait(60)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped")
    until(lambda: page.site.metric("umbel_requests_total", status="499"))
    assert spy.settled_pages().held == 0
    spy.engine.runner = runner


def test_a_refusal_is_shown(page):
    grow(page, " w1" * 400)
    expect(page.get_by_role("alert")).to_contain_text("400 tokens")


def test_narrow_and_dark(browser, model):
    colours = []
    with in_thread(model) as site:
        for scheme in "light", "dark":
            size = {"width": 340, "height": 640}
            with visit(browser, site, viewport=size, color_scheme=scheme) as page:
                grow(page, seed=1)
                page.locator(".token").last.click()
                box = page.get_by_role("dialog").bounding_box()
                assert 0 <= box["x"] <= box["x"] + box["width"] <= size["width"]
                assert 0 <= box["y"] <= box["y"] + box["height"] <= size["height"]
                for part in "html", "#canvas":
                    assert page.locator(part).evaluate("e => e.scrollWidth") <= size["width"]
                colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours[0] != colours[1]


def test_markup_stays_text_behind_a_key(browser, tmp_path):
    words = [f"{MARKUP}{i};" for i in range(len(WORDS))]
    flags = f"--name={MARKUP}", "--api-key=sesame"
    # Without the content policy, which would hide a fault of the page's own.
    with (
        in_process(write_model(tmp_path, words), *flags) as site,
        visit(browser, site, bypass_csp=True) as page,
    ):
        for key in "wrong", "sesame":
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_be_visible(visible=key == "wrong")
        expect(page.locator("#model")).to_have_text(MARKUP)
        grow(page, words[0], seed=1, max_tokens=4)
        page.locator(".token").first.click()
        for part in ".root > .run", ".token", ".option":
            assert MARKUP in page.locator(part).first.text_content()
        assert page.locator("body script, img:not([src$='icon.svg'])").count() == 0
        assert page.evaluate("window.ran") is None
        assert "default-src 'self'" in site.ask("/").headers["content-security-policy"]


def test_a_character_belongs_to_the_token_that_completes_it(page):
    script = """async (pieces) => {
        const { Node } = await import("./playground/tree.js");
        const last = pieces.reduce((node, bytes, id) => node.grow({ id, bytes }), new Node());
        return last.path.map((node) => node.text);
    }"""
    data = list("a🦉é".encode())
    assert page.evaluate(script, [data[:2], data[2:4], data[4:6], data[6:]]) == ["a", "", "🦉", "é"]
