"""The `tst` command and the three scripts: parse, call, print."""

from tst_utils.cli.entry import main, parse, read_flags, run_command, run_script

__all__ = ["main", "parse", "read_flags", "run_command", "run_script"]
