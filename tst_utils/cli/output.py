"""What the commands share."""

from tst_utils.console import speaks


def start_torch(repeatable: bool = False) -> None:
    from tst_utils.runtime import tune_process

    tune_process(repeatable)


def show(*paragraphs: str) -> None:
    """Results go to standard output, from the first process."""
    if speaks():
        print("\n\n".join(paragraph for paragraph in paragraphs if paragraph), flush=True)
