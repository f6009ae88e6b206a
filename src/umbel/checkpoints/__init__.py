"""From files on disk to an architecture, named weights and a tokenizer."""
