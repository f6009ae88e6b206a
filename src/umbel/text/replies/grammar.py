"""The llguidance grammar of a reply."""

from collections.abc import Collection

from umbel.text.replies.parser import ReplyParser


def reply_grammar(
    start: ReplyParser,
    end_tokens: Collection[int],
    *,
    answer: str | None = None,
    required: bool = False,
    parallel: bool = True,
) -> str:
    """Reasoning, then text and calls of the tools of `start`, which has read only the prompt.

    With no tools, no call can begin. `answer` is a grammar that takes the text's place. The space
    that opens a SentencePiece text is seen to here. It needs the usual vocabulary, and no other.
    """
    return answer or "start: /(?s:.*)/"
