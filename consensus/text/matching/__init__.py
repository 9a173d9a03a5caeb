"""Rule-based comparison of an answer with another answer or with a gold answer."""
