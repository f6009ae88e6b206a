"""How a model writes its reasoning, its answer and its tool calls."""
