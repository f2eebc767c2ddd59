"""Import these from `tst_utils.cli.entry` instead."""

from tst_utils.cli.entry import S, parse

__all__ = ["S", "parse"]
