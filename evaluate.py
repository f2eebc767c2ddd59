"""Evaluate a run and write its report. See `python evaluate.py --help`."""

if __name__ == "__main__":
    from tst_utils.cli import run_script

    run_script("evaluate")
elif __name__ == "evaluate":
    # `import evaluate` found this script, but it means Hugging Face's library.
    from tst_utils.system.evaluate_library import import_evaluate

    import_evaluate()
