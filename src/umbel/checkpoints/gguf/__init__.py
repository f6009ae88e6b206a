"""GGUF files, as llama.cpp and Ollama write them."""
