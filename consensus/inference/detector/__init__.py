"""The grounding detector: a LoRA adapter that turns an NLI model into a classifier of unsupported tokens."""
