"""The families that Umbel runs itself."""

# By model_type: a module of this package, and its class. Only the one in use is imported.
FAMILIES = {
    "bart": "bart.Bart",
    "gemma3_text": "gemma3.Gemma3",
    "gpt_neo": "gpt_neo.GptNeo",
    "gpt_neox": "gpt_neox.GptNeoX",
    "gpt2": "gpt2.Gpt2",
    "llama": "llama.Llama",
    "marian": "marian.Marian",
    "mistral": "mistral.Mistral",
    "mt5": "mt5.Mt5",
    "phi3": "phi3.Phi3",
    "qwen2": "qwen.Qwen2",
    "qwen3": "qwen.Qwen3",
    "t5": "t5.T5",
}
