"""Stage 1: train a base classifier. See `python train_base.py --help`."""

from tst_utils.cli import run_script

if __name__ == "__main__":
    run_script("train-base")
