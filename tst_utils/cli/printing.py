"""Results on standard output."""

import re

from tst_utils.system.console import speaks

BREAKS = re.compile(r"[\x00-\x1f\x85\u2028\u2029]")


def show(*paragraphs: str) -> None:
    """Results go to standard output, from the first process."""
    if speaks():
        print("\n\n".join(paragraph for paragraph in paragraphs if paragraph), flush=True)


def tab_separated(*cells: str) -> str:
    """One line, whatever the cells hold: a tab or a line break in one is written as Python would, such as `\\t`."""
    return "\t".join(BREAKS.sub(lambda found: repr(found[0])[1:-1], cell) for cell in cells)
