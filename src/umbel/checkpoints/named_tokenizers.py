"""The tokenizer for a name: a path, one of tiktoken's encodings, or a model on the hub."""

from collections.abc import Sequence

from umbel.checkpoints.locate import local, locate_tokenizer
from umbel.checkpoints.tokenizer_files import TokenizerFiles, read_tokenizer
from umbel.checkpoints.weight_files import is_gguf
from umbel.errors import CheckpointError

GPT2_SIZE = 50257


def open_tokenizer(source: str, special_tokens: Sequence[str] | None = None) -> TokenizerFiles:
    if "/" not in source and local(source) is None:
        import tiktoken

        if source in tiktoken.list_encoding_names():
            return open_tiktoken(source)
    path = locate_tokenizer(source)
    if path.is_dir() or not is_gguf(path):
        return read_tokenizer(path, special_tokens)
    from umbel.checkpoints.gguf import reader, tokenizer  # only a GGUF file pays for the import

    return tokenizer.read_tokenizer(reader.read_gguf(path).metadata, path)


def open_tiktoken(name: str) -> TokenizerFiles:
    if name in ("gpt2", "r50k_base"):  # the same vocabulary, from the cache that models use
        return read_tokenizer(locate_tokenizer("openai-community/gpt2"))._replace(origin=name)
    import tiktoken

    from umbel.text.tiktoken_tokenizer import TiktokenTokenizer

    if name not in tiktoken.list_encoding_names():
        raise CheckpointError(f"tiktoken has no encoding {name!r}. Use the tokenizer option.")
    try:
        tokenizer = TiktokenTokenizer(tiktoken.get_encoding(name))
    except (OSError, ValueError, ImportError) as error:
        raise CheckpointError(
            f"tiktoken cannot download {name} ({type(error).__name__}). Check the network, or name "
            "a file with the tokenizer option."
        ) from None
    end = tokenizer.token_for("<|endoftext|>")
    return TokenizerFiles(name, tokenizer, {}, end, end, None)
