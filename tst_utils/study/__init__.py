"""Studies: bases, a grid of heads and an evaluation, reported beside the published figures."""
