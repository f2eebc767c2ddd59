"""Moved to pages.py."""

from tst_utils.report.pages import classes_topic as classes_topic
from tst_utils.report.pages import mistakes_topic as mistakes_topic
