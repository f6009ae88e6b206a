"""HTTP requests in the OpenAI protocol, as calls of the public API."""
