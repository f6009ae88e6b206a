"""`--tree`: completions as a tree that forks where they part."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from umbel.cli.samples import visible
from umbel.results import Generation
from umbel.text.incremental import IncrementalDecoder
from umbel.text.tokenizer import Tokenizer

_NARROWEST_TEXT = 24  # columns; a deeper tree grows past the screen's edge and loses nothing


def print_tree(
    prompt: str, generation: Generation, tokenizer: Tokenizer, *, skip_special: bool = True
) -> None:
    leaves = []
    for number, completion in enumerate(generation.completions, 1):
        decoder = IncrementalDecoder(
            tokenizer,
            generation.prompt_tokens,
            skip_special=skip_special,
            healed=generation.healed_token,
        )
        pieces, left = [], completion.text  # cut at the tokens' borders, less any stop string
        for token in completion.tokens:
            size = len(decoder.push(token))
            pieces.append(left[:size])
            left = left[size:]
        leaves.append(([*filter(None, [*pieces, left])], f" #{number} {completion.score:.2f}"))
    root = Tree(Text(_one_line(prompt) or "(start)", "bold"), guide_style="dim")
    console = Console(emoji=False, highlight=False)
    console.width = max(console.width, 4 * _grow(root, leaves) + _NARROWEST_TEXT)
    for line in console.render_lines(root, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _grow(parent: Tree, leaves: Sequence[tuple[list[str], str]]) -> int:
    """Add a child for each distinct first piece. Returns the depth below `parent`."""
    groups: dict[str, list[tuple[list[str], str]]] = {}
    for leaf in leaves:
        groups.setdefault("".join(leaf[0][:1]), []).append(leaf)
    depth = 0
    for group in groups.values():
        shared = []
        for column in zip(*(pieces for pieces, _ in group), strict=False):
            if len(set(column)) > 1:
                break
            shared.append(column[0])
        labels = "".join(label for pieces, label in group if len(pieces) == len(shared))
        child = parent.add(Text.assemble(_one_line("".join(shared)), (labels, "cyan")))
        rest = [(pieces[len(shared) :], label) for pieces, label in group if pieces[len(shared) :]]
        depth = max(depth, 1 + _grow(child, rest))
    return depth


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "↵").replace("\t", "→")
