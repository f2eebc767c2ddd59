"""Moved to study.py."""

from tst_utils.commands.study import model_size as model_size
from tst_utils.commands.study import work_table as work_table
