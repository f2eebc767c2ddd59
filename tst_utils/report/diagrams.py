"""Moved to figures.py."""

from tst_utils.report.figures import before_and_after as before_and_after
from tst_utils.report.figures import error_chart as error_chart
