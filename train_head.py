"""Stage 2: train a TST or V-TST head. See `python train_head.py --help`."""

from tst_utils.cli import run_script

if __name__ == "__main__":
    run_script("train-head")
