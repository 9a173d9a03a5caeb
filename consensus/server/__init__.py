"""The HTTP scoring server and chat completions proxy."""
