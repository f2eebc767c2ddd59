"""The `tst` commands beyond the three scripts. `cli/commands.py` says where each one starts."""
