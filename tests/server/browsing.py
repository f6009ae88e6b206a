"""The playground in Chromium, with a model whose tokens a test can read."""

import base64
import json
import shutil
import string
import zlib
from contextlib import contextmanager

from playwright.sync_api import expect
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import tiny
from tests.support.spy import Spy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
OFFLINE += ["--disable-quic", "--no-first-run", "--disable-gpu"]
# The browser's own address bar is a web page too, which would be drawn again for every address.
_UNUSED = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,SpareRendererForSitePerProcess"
FRUGAL = [f"--disable-features={_UNUSED},OptimizationHints,MediaRouter,Translate"]
WIDE, NARROW = {"width": 1280, "height": 720}, {"width": 375, "height": 640}
SMALL = {"width": 760, "height": 490}  # the least that is laid out as a wide screen is
KEY = "sesame"
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;</span>]]>'
PROMPT = " w1 w2"
# The tokens from the root to each end of the tree as the page nests them, and the note there.
_ENDS = """() => [...document.querySelectorAll(".leaf, .branch:has(> .run > .note)")].map((end) => {
    const tokens = [];
    for (let branch = end; branch; branch = branch.parentElement.closest(".branch")) {
        const own = branch.querySelectorAll(":scope > .run > .token");
        tokens.unshift(...[...own].map((token) => token.textContent));
    }
    return [tokens, end.querySelector(":scope > .run > .note")?.textContent ?? ""];
})"""
# By name. A click on each would cost more than the rest of a test.
_FILL = """(values) => {
    for (const [name, value] of Object.entries(values)) {
        const radio = name === "method" ? `[value=${value}]` : "";
        const field = document.querySelector(`#composer [name=${name}]${radio}`);
        if (field.disabled) throw Error(`${name} does not apply`);
        if (radio || field.type === "checkbox") field.checked = Boolean(value);
        else field.value = value;
        field.dispatchEvent(new Event("input", { bubbles: true }));
    }
}"""
# Back to the first screen. A new load would cost more than most tests do.
_RESET = """() => {
    const $ = (selector) => document.querySelector(selector);
    for (const name of Object.keys(sessionStorage))
        if (!name.endsWith(" key")) sessionStorage.removeItem(name);
    history.replaceState(null, "", "/");
    $("#composer").reset();
    if (!$("#rare").hidden) $("#more").click();
    if ($("#dropped input").checked) $("#dropped input").click();
    dispatchEvent(new Event("hashchange"));
}"""

expect.set_options(timeout=60_000)


def write_model(folder):
    """Its tokens are ASCII characters, the words " w0" to " w99", and markup. It can also spell
    猫 in three tokens, but is never likely to."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((ascii_, _),) = splitter.pre_tokenize_str(string.printable[:97] + "\x01")
    ((cat, _),) = splitter.pre_tokenize_str("猫")
    merges = [("Ġ", "w"), ("Ġ", "Ġ"), ("ĠĠ", "ĠĠ")]
    merges += [(f"Ġw{str(i)[:-1]}", str(i)[-1]) for i in range(100)]
    pieces = [*tiny.SPECIALS, *cat, *ascii_, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(tiny.SPECIALS)
    tokenizer.add_tokens([MARKUP])
    tiny.write_llama(folder, tokenizer.to_str, tokenizer.get_vocab_size())
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][[pieces.index(byte) for byte in cat]] /= 100
    save_file(tensors, folder / "model.safetensors")
    return folder


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def reset(page):
    expect(page.locator("#model")).not_to_be_empty()
    page.evaluate(_RESET)


def follow(page, address):
    """As someone else, who was sent the link and pastes it over the first screen."""
    page.evaluate(_RESET)
    page.goto(address)
    settle(page)


def settle(page):
    expect(page.locator("#tree:visible")).to_have_attribute("aria-busy", "false")


def fill(page, **values):
    page.evaluate(_FILL, values)


def start(page, prompt=PROMPT, **options):
    fill(page, prompt=prompt, **options)
    page.keyboard.press("Control+Enter")


def grow(page, *arguments, **options):
    start(page, *arguments, **options)
    expect(page.locator("#tree")).to_have_attribute("aria-busy", "false")


def pick(page, token, alternative):
    """Each by its place on the page."""
    page.locator(".token").nth(token).dispatch_event("click")
    page.locator(".option").nth(alternative).dispatch_event("click")
    settle(page)


def notes(page):
    """By the tokens that lead to each."""
    return {tuple(tokens): note for tokens, note in page.evaluate(_ENDS)}


def shown(page):
    return set(notes(page))


def spelled(model, completions, before=()):
    paths = ([*before, *c.tokens, *[c.end_token] * (c.end_token is not None)] for c in completions)
    return {tuple(map(model.tokenizer.token_text, path)) for path in paths}


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def link(page):
    page.evaluate("document.querySelector('#toast').textContent = ''")
    page.get_by_role("button", name="Copy link").dispatch_event("click")
    expect(page.locator("#toast")).to_have_text("Copied the link")
    return clipboard(page)


def saved(page, kind):
    with page.expect_download() as download:
        page.get_by_role("button", name=kind, exact=True).dispatch_event("click")
    return download.value.path().read_bytes()


def fragment(recipe):
    data = base64.urlsafe_b64encode(zlib.compress(json.dumps(recipe).encode()))
    return "#v1." + data.decode().rstrip("=")


@contextmanager
def paused(model, steps):
    """The engine stands still after so many steps, until the end of the block."""
    runner, spy = model._thread.engine.runner, Spy(model, pause_after=steps)
    try:
        yield spy
    finally:
        spy.settled_pages()
        spy.engine.runner = runner
