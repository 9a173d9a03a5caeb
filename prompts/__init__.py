"""The built-in prompt templates, installed as `consensus.prompts`."""
