"""Between text and token ids. Knows no model."""
