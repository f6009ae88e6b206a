"""A `response_template`, read for one vocabulary."""

from collections.abc import Mapping
from typing import Any

from umbel.text.replies.built_in import built_in_template
from umbel.text.tokenizer import Tokenizer


class ReplyFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_template: str,
        response_template: Mapping[str, Any] | None = None,
    ) -> None:
        """Build it once for a model. `chat_template` is the source."""
        self.tokenizer = tokenizer
        fields = (response_template or built_in_template(chat_template))["fields"]
        # The prompt must then describe the tools and ask for the plain form:
        # <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>
        self.is_plain = "tool_calls" not in fields
        self.has_reasoning = "reasoning_content" in fields
