"""Stage 2: heads, trained on stored features."""
