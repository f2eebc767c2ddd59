"""Settings: frozen dataclasses that check themselves when built. Importing them loads no torch."""
