"""What is odd about images that can be read. Each kind is said once for a whole set."""

from collections import Counter
from collections.abc import Iterable

from tst_utils.config.names import printable

DARK, BLANK, CLIPPED, PAGES = "dark", "blank", "clipped", "pages"
STORED = "It is set when training or calibrating, and stored with the model."
SENTENCES = {
    DARK: (
        "use at most a quarter of their range of values, and so are nearly black",
        f"--value-range gives the values of black and white, such as 0 4095 for 12 bits. {STORED}",
    ),
    BLANK: (
        "are blank, since what is not transparent has the background's colour",
        f"--background sets another, such as black. {STORED}",
    ),
    CLIPPED: ("have values outside --value-range", "Those count as black or white."),
    PAGES: ("have several pages or frames", "Only the first is read."),
}


def remark_on_one(image: str, kind: str) -> str:
    """Where images come one at a time, the first of a kind stands for all."""
    fact, remedy = SENTENCES[kind]
    return f"{printable(image)}, and perhaps later images, {fact}. {remedy}"


class Remarks:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, image: str, kinds: Iterable[str]) -> None:
        for kind in kinds:
            self._counts[kind] += 1
            self._examples.setdefault(kind, printable(image))

    def sentences(self) -> list[str]:
        return [
            f"{self._counts[kind]:,} of the images, such as {self._examples[kind]}, {fact}. {remedy}"
            for kind, (fact, remedy) in SENTENCES.items()
            if kind in self._counts
        ]
