"""Moved to train_head.py: import from tst_utils.scripts.train_head, and delete this file."""

from tst_utils.scripts.train_head import HeadTrainer, try_head

__all__ = ["HeadTrainer", "try_head"]
