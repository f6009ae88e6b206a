"""Reads the requests of OpenAI's protocol, for the server and for batch jobs."""
