"""The most that the product takes on. Each is well above real use, and is checked before memory is spent."""

from dataclasses import dataclass

from tst_utils.errors import TstError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def __str__(self) -> str:
        return f"{self.most:,} {self.unit}"

    def check(self, subject: str, *counts: int | None) -> None:
        if any(count is not None and count > self.most for count in counts):
            raise TstError(f"{subject} is over the limit of {self}.")


WRN_PARAMETERS = Limit(1_000_000_000, "parameters in a WRN")
WRN_DEPTH = Limit(2_000, "layers in a WRN")
PRETRAINED_PARAMETERS = Limit(10_000_000_000, "parameters in a pretrained model")
PRETRAINED_TENSORS = Limit(10_000, "weight tensors in a pretrained model")
IMAGE_SIDE = Limit(4_096, "pixels a side")
BATCH = Limit(1_000_000_000, "images in a batch")
LATENT_DIM = Limit(4_096, "latent dimensions")
MEMBERS = Limit(100, "members")
ENSEMBLE_SIZE = Limit(100_000_000, "for members times the square of the latent size")
SAMPLES = Limit(10_000, "samples")
CANDIDATE_VALUES = Limit(100, "values")
SEEDS = Limit(10_000, "seeds")
VIEWS = Limit(10_000, "views")
RESAMPLES = Limit(100_000, "resamples")
RESAMPLED_BINS = Limit(10_000_000, "for resamples times bins")
COMPARED_RUNS = Limit(1_000, "runs")
STUDY_BASES = Limit(1_000, "bases in a study")
STUDY_HEADS = Limit(5_000, "heads in a study")
STUDY_FILES = Limit(200, "included files in a study")
YAML_BYTES = Limit(1_000_000, "bytes in a settings file")
RECORD_BYTES = Limit(16_000_000, "bytes in a stored YAML record")
YAML_VALUES = Limit(1_000_000, "YAML values with aliases written out")
YAML_DEPTH = Limit(50, "levels of YAML nesting")
TABLE_BYTES = Limit(4_000_000_000, "bytes in a table or a file of arrays")
WORKBOOK_BYTES = Limit(1_000_000_000, "bytes in an unpacked workbook")
LINE_BYTES = Limit(8_000_000, "characters in a table's line")
COLUMNS = Limit(100_000, "columns")
REQUEST_BYTES = Limit(64_000_000, "bytes in a request")
ARCHIVE_FILES = Limit(10_000_000, "files in an archive")
