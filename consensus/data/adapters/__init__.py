"""Adapters from other APIs and frameworks to one message form, which is that of OpenAI's chat completions."""
