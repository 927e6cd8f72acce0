"""Top-K recommendations with rules and a fallback, and their explanations."""
