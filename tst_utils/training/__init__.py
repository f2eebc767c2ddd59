"""Runs, and the two stages that fill them."""
