"""The calibrated models that programs use: `CalibratedModel` for images, and `FittedCalibrator` for predictions.

A `CalibratedModel` has a backend, ONNX or PyTorch, which ends in a `Postprocessor`. A `FittedCalibrator` is a
`Postprocessor` alone. Only the PyTorch backend imports torch.
"""

import base64
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import safetensors.numpy
from PIL import Image

from tst_utils.config.commands import PromiseSettings
from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import PredictionKind, check_classes, printable
from tst_utils.config.options import Settings
from tst_utils.console import Note, say, warn
from tst_utils.data.given_images import as_decodable, each_given_image
from tst_utils.data.pixels import DamagedImage, Decodable, FirstImageWarnings, decode, is_image
from tst_utils.data.prediction_files import read_new
from tst_utils.data.predictions import GivenPredictions, PredictionForm
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.thresholds import HeldOut, Thresholds
from tst_utils.errors import TstError, reading
from tst_utils.libraries import is_installed, require
from tst_utils.machine import own_cores
from tst_utils.metrics.outcomes import likeliest
from tst_utils.parallel import map_in_threads, taking_turns
from tst_utils.plugins import Trust
from tst_utils.serving.folder import (
    copy_weights,
    is_onnx_alone,
    load_held_out,
    load_postprocessor,
    pack_held_out,
    read_record,
    remove_model,
    save_postprocessor,
    unpack_held_out,
    write_record,
)
from tst_utils.serving.log import traces_of
from tst_utils.serving.onnx_backend import (
    UNKNOWN_METHOD,
    OnnxBackend,
    OnnxGraph,
    check_onnx_output,
    record_of_earlier_file,
)
from tst_utils.serving.postprocess import DECISIONS, BatchOutput, Postprocessor, Prediction
from tst_utils.storage.files import MODEL_RECORD, digest, file_digest, open_output, real_path, write_new_folder
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.migrations import Record
from tst_utils.storage.ownership import MODEL_ONNX, stored_files, without_paths

if TYPE_CHECKING:
    from tst_utils.decisions.drift import ShareChange
    from tst_utils.serving.torch_backend import TorchBackend

EXPORT_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
NO_HELD_OUT = "This model is from an earlier release, which kept no figures of its calibration images"
RECALIBRATE = "Run `tst calibrate` on the original model and labelled images, with a new --out."

GivenImage = str | Path | bytes | Image.Image | np.ndarray


class ImageResult(NamedTuple):
    """What became of one image in a stream."""

    name: str
    remarks: list[str]
    problem: str | None = None
    """Why it cannot be read, after its name."""
    pixels: np.ndarray | None = None
    """Kept only until the network has seen them."""
    prediction: Prediction | None = None
    traces: Record | None = None
    """What a check needs beside the prediction, if that was asked for."""


@dataclass(eq=False, repr=False)
class CalibratedModel:
    """A classifier of images with calibrated probabilities. Get one from `tst_utils.load` or `tst_utils.calibrate`."""

    backend: "OnnxBackend | TorchBackend"
    classes: tuple[str, ...]
    method: str
    """The calibrator's name, as in the report. `base` means that nothing was changed."""
    held_out: HeldOut | None = None
    source: Path | None = None
    """The folder or ONNX file that it was opened from."""
    record: Record | None = None
    """That folder's record, which says where the weights behind an ONNX backend are."""

    @cached_property
    def _remarks(self) -> FirstImageWarnings:
        return FirstImageWarnings()

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backend.preprocessing

    @property
    def thresholds(self) -> Thresholds:
        return self.backend.thresholds

    @property
    def guaranteed(self) -> bool:
        """Whether it has a promise that holds. It may hold by reviewing a class, or by listing every class."""
        return self.thresholds.guaranteed

    @cached_property
    def identity(self) -> str:
        """A digest that a model shares with its copies and exports, by which a check knows its records."""
        logits = self.held_out and self.held_out.logits.tobytes()
        return f"m{digest(self.classes, self.thresholds.to_dict(), logits)[:12]}"

    def with_thresholds(self, thresholds: Thresholds, held_out: HeldOut) -> Self:
        return replace(self, backend=self.backend.with_thresholds(thresholds), held_out=held_out)

    # Predicting

    def predict(self, image: GivenImage) -> Prediction:
        return self.backend(self._pixels(image)).prediction(0, self.classes)

    def predict_many(self, images: Any) -> list[Prediction | None]:
        """What `predict` gives for each image, in order and faster. Only a few images are in memory at a time.

        It takes any iterable, an array, a data set or a DataLoader. An unreadable image gives None, and a warning.
        """
        predictions = []
        for result in self.stream(each_given_image(images, self.preprocessing)):
            self._remarks.warn(result.name, result.remarks)
            if result.problem:
                warn(result.problem)
            predictions.append(result.prediction)
        return predictions

    def preprocess(self, image: GivenImage) -> np.ndarray:
        """The image as float32 of (3, height, width). A stack of these is the ONNX model's input."""
        return np.ascontiguousarray(self.preprocessing.normalised(self._pixels(image))[0])

    def stream(self, images: Iterable[Decodable], traced: bool = False) -> Iterator[ImageResult]:
        """A result for each image, in order. Threads decode ahead while the network runs."""
        size = self.backend.batch
        tasks = (self._decoding(image, f"Image {position}") for position, image in enumerate(images))
        decoded = map_in_threads(lambda task: task(), tasks, own_cores(), ahead=2 * size)
        batches = iter(lambda: list(itertools.islice(decoded, size)), [])
        answer = partial(self._answer, traced=traced)
        return itertools.chain.from_iterable(map_in_threads(answer, batches, self.backend.threads))

    def answer_batch(self, images: list[bytes]) -> list[ImageResult]:
        """The traced results of up to a batch of files, in the caller's thread."""
        results = self._answer([self._decode(image, "The image") for image in images], traced=True)
        for result in results:
            self._remarks.warn(result.name, result.remarks)
        return results

    def record_of(self, result: ImageResult, path: str | None, unique: object) -> Record:
        """A traced result as a log has it. Its id is a digest of the image, the path and what makes it `unique`."""
        assert result.traces is not None
        own = {"id": f"i{digest(result.traces['fingerprint'], path, unique)[:20]}", "model": self.identity}
        return {"path": path, **vars(result.prediction), **own, **result.traces}

    def run(self, images: np.ndarray) -> BatchOutput:
        """The outputs for any number of decoded images: uint8 of (count, height, width, 3)."""
        size = self.backend.batch
        batches = (images[start : start + size] for start in range(0, len(images), size))
        return BatchOutput.joined(map_in_threads(self.backend, batches, self.backend.threads))

    def _pixels(self, image: GivenImage) -> np.ndarray:
        result = self._decode(as_decodable(image, self.preprocessing), "The image")
        if result.pixels is None:
            raise DamagedImage(result.problem)
        self._remarks.warn(result.name, result.remarks)
        return result.pixels[None]

    def _decode(self, image: Decodable, unnamed: str) -> ImageResult:
        name, geometry = str(image) if isinstance(image, Path) else unnamed, self.preprocessing.geometry
        try:
            with taking_turns() if isinstance(image, Image.Image) else nullcontext():  # Threads may share a PIL image.
                pixels, remarks = decode(image, geometry)
                return ImageResult(name, remarks, pixels=pixels)
        except DamagedImage as error:
            return ImageResult(name, [], f"{name}: {error}")

    def _decoding(self, image: Decodable, unnamed: str) -> Callable[[], ImageResult]:
        """A task for a thread. A PIL image is read at once, since its owner may close or change it."""
        if isinstance(image, Image.Image):
            result = self._decode(image, unnamed)
            return lambda: result
        return partial(self._decode, image, unnamed)

    def _answer(self, batch: list[ImageResult], traced: bool) -> list[ImageResult]:
        if whole := {position: result.pixels for position, result in enumerate(batch) if result.pixels is not None}:
            output = self.backend(pixels := np.stack(list(whole.values())))
            traces = traces_of(pixels, output) if traced else None
            for row, position in enumerate(whole):
                prediction, own = output.prediction(row, self.classes), traces[row] if traces else None
                batch[position] = batch[position]._replace(pixels=None, prediction=prediction, traces=own)
        return batch

    # Opening

    @classmethod
    def open(cls, folder: Path, device: str, trust: Trust, note: Note, cores: int | None = None) -> Self:
        """The model in a folder: in onnxruntime on a CPU, and in PyTorch on a GPU. `note` hears of any exception."""
        record, on_cpu = _record_of_images(folder), device.startswith("cpu")
        if is_onnx_alone(record):
            if not on_cpu:
                note(f"{folder} is stored as ONNX, so it runs on the CPU.")
        elif not on_cpu:
            return cls._in_pytorch(folder, record, device, trust)
        elif obstacle := _obstacle_to_onnx(folder, record):
            note(f"{folder} runs in PyTorch, which is slower. {obstacle}")
            return cls._in_pytorch(folder, record, device, trust)
        return cls._of_folder(OnnxBackend.load(folder, record, cores), folder, record)

    @classmethod
    def open_weights(cls, folder: Path, device: str, trust: Trust) -> Self:
        """The model in a folder, in PyTorch on any device."""
        if is_onnx_alone(record := _record_of_images(folder)):
            raise TstError(f"{folder} is stored as ONNX, which does not give its features.")
        return cls._in_pytorch(folder, record, device, trust)

    @classmethod
    def _in_pytorch(cls, folder: Path, record: Record, device: str, trust: Trust) -> Self:
        require(f"Running {folder} from its weights", "torch")
        from tst_utils.serving.torch_backend import TorchBackend

        with reading(folder / MODEL_RECORD):
            return cls._of_folder(TorchBackend.load(folder, record, device, trust), folder, record)

    @classmethod
    def _of_folder(cls, backend: "OnnxBackend | TorchBackend", folder: Path, record: Record) -> Self:
        held_out = load_held_out(folder, record)
        return cls(backend, tuple(record["classes"]), record["method"], held_out, folder.absolute(), record)

    @classmethod
    def open_onnx(cls, path: Path, cores: int | None) -> Self:
        """The model in an exported file, whose metadata holds what a folder's record does."""
        require(f"Running {path}", "onnxruntime")
        with reading(path, "It must be a whole ONNX file from `tst export`."):
            graph = OnnxGraph(path.read_bytes(), cores)
            if graph.outputs[:2] != BatchOutput._fields[:2]:
                raise TstError(
                    f"{path} is not calibrated. `tst calibrate --model {path} --data DATA --out FOLDER` does that."
                )
            if graph.takes_photos:
                raise TstError(
                    f"{path} is for other runtimes. Give its folder, or a file without --with-preprocessing."
                )
            facts = graph.metadata("classes", "preprocessing", "promise", "tst")
            if not {"classes", "preprocessing"} <= facts.keys():
                raise TstError(
                    f"{path} has lost its metadata, as some optimisers cause. Export it again from its folder."
                )
            classes, held_out = check_classes(facts["classes"]), None
            record: Record = {"classes": classes}
            record |= (
                MODEL_FORMAT.upgraded(facts["tst"], path) if "tst" in facts else record_of_earlier_file(graph, facts)
            )
            if "held_out" in record:
                held_out = unpack_held_out(safetensors.numpy.load(base64.b64decode(record["held_out_arrays"])), record)
            backend = OnnxBackend.of(graph, record, facts["preprocessing"])
        return cls(backend, tuple(classes), str(record["method"]), held_out, path.absolute())

    # Storing

    def export_onnx(
        self, path: str | Path, *, overwrite: bool = False, with_preprocessing: bool = False
    ) -> float | None:
        """Write an ONNX model with a dynamic batch size, which has been checked in onnxruntime.

        Returns its largest difference from PyTorch in a probability, or None if the model is stored as ONNX alone.
        An existing file that is no earlier export is replaced only with `overwrite`, and the model's own never.
        `with_preprocessing`, its input is one uint8 RGB image of any size instead.
        """
        path = Path(path)
        if (
            not with_preprocessing
            and isinstance(self.backend, OnnxBackend)
            and self._is_own_onnx_file(self.backend, path)
        ):
            return self.backend.difference
        check_onnx_output(path, overwrite, stored_files(self.source) if self.source else ())
        return self._write_onnx(path, with_preprocessing=with_preprocessing)

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very model already."""
        folder = Path(folder)
        if isinstance(self.backend, OnnxBackend):
            require("Writing a model's folder", "onnx")
        is_repeat = not isinstance(self.backend, OnnxBackend) and (folder / MODEL_RECORD).exists()
        write_new_folder(folder, lambda scratch: self.write(scratch, {}, earlier=folder if is_repeat else None))

    def write(
        self, folder: Path, origin: Record, images: np.ndarray | None = None, earlier: Path | None = None
    ) -> None:
        """Write the weights, the ONNX model and the record. Real `images` join the check of a new ONNX model.

        A trace need not repeat to the byte. So if the files are only to be compared with an `earlier` folder's, that
        folder's ONNX model stands.
        """
        parts = self._write_weights(folder)
        if parts is None:
            self._write_onnx(folder / MODEL_ONNX, images)
            stored = {"digest": file_digest(folder / MODEL_ONNX), "preprocessing": self.preprocessing.to_dict()}
            parts = {"backbone": {"architecture": "onnx"} | stored}
        elif earlier:
            stored = read_record(earlier).get("onnx", {})
            parts["onnx"] = stored | ({"digest": file_digest(earlier / MODEL_ONNX)} if "digest" in stored else {})
        else:
            parts["onnx"] = self._write_onnx_beside_weights(folder / MODEL_ONNX, images)
        write_record(folder, self.method, self.classes, self.thresholds, self.held_out, parts | {"origin": origin})

    def _write_weights(self, folder: Path) -> Record | None:
        """Write the weights and return their part of the record, or None if the model is stored as ONNX alone."""
        if not isinstance(self.backend, OnnxBackend):
            return self.backend.save(folder, len(self.classes)) if self.backend.architecture else None
        if not (self.source and self.record) or is_onnx_alone(self.record):
            return None
        if not (self.source / MODEL_RECORD).exists() or read_record(self.source) != self.record:
            warn(f"{self.source} was changed or removed, so the new folder holds the ONNX model without the weights.")
            return None
        return copy_weights(self.source, self.record, folder)

    def _write_onnx_beside_weights(self, path: Path, images: np.ndarray | None) -> Record:
        try:
            difference = self._write_onnx(path, images)
        except TstError as error:
            warn(f"The model is stored without an ONNX model, so serving it needs PyTorch. {error}")
            return {"refused": without_paths(str(error))}
        return {"digest": file_digest(path), "difference": difference}

    def _write_onnx(
        self, path: Path, images: np.ndarray | None = None, with_preprocessing: bool = False
    ) -> float | None:
        if self.method == UNKNOWN_METHOD:
            raise TstError(
                "This ONNX file is from an earlier release, and can only be served. Export its folder again."
            )
        if isinstance(self.backend, OnnxBackend):
            content, difference = self.backend.export(self._onnx_metadata()), self.backend.difference
        else:
            require("An export to ONNX", *EXPORT_LIBRARIES)
            from tst_utils.serving.onnx_export import export

            content, difference = export(self.backend, self._onnx_metadata(), images)
        if with_preprocessing:
            from tst_utils.serving.onnx_preprocessing import with_photo_input

            content = with_photo_input(content, self.preprocessing)
        with open_output(path) as stream:
            stream.write(content)
        return difference

    def _onnx_metadata(self) -> dict[str, Any]:
        """What an ONNX file holds beside its graph, so that it is served and checked without its folder."""
        record = {"method": self.method, "thresholds": self.thresholds.to_dict()}
        if self.held_out:
            arrays, record["held_out"] = pack_held_out(self.held_out)
            record["held_out_arrays"] = base64.b64encode(safetensors.numpy.save(arrays)).decode()
        return {
            "classes": self.classes,
            "preprocessing": self.preprocessing.to_dict(),
            "decisions": DECISIONS,
            "promise": asdict(self.thresholds.promise) | {"guaranteed": self.guaranteed},
            "tst": MODEL_FORMAT.stamped(record),
        }

    def _is_own_onnx_file(self, backend: OnnxBackend, path: Path) -> bool:
        """Whether it was opened from this file of its folder, and no new threshold or edit has left that behind."""
        if not (self.source and self.record and real_path(path) == real_path(self.source / MODEL_ONNX)):
            return False
        facts = backend.graph.metadata("classes", "preprocessing")
        return (
            self.record["thresholds"] == self.thresholds.to_dict()
            and backend.new_cutoffs is None
            and facts.get("classes") == list(self.classes)
            and Preprocessing.from_dict(facts["preprocessing"]) == self.preprocessing
            and path.is_file()
            and path.read_bytes() == backend.graph.content
        )


def _record_of_images(folder: Path) -> Record:
    record = read_record(folder)
    if "predictions" in record:
        raise TstError(
            f"{folder} was calibrated from predictions, so it has no network. "
            "Give it predictions, with `tst predict` or tst_utils.load_calibrator."
        )
    return record


def _obstacle_to_onnx(folder: Path, record: Record) -> str | None:
    if "onnx" not in record:
        return f"Its release stored no ONNX model. `tst export {folder} --out NEW` writes a copy that has one."
    if "refused" in record["onnx"]:
        return f"It has no ONNX model. {record['onnx']['refused']}"
    return None if is_installed("onnxruntime") else "Its ONNX model needs `pip install onnxruntime`."


@dataclass(frozen=True)
class Answers:
    """What `FittedCalibrator.decide` returns."""

    probabilities: np.ndarray
    """(images, classes)"""
    label: np.ndarray
    """The likeliest class of each image, as its position in `FittedCalibrator.classes`."""
    abstain: np.ndarray
    """Whether the confidence is too low for the error rate. Never, if the fit was given none."""
    shortlist: np.ndarray
    """A mask of (images, classes). Without a coverage, it holds the label alone."""
    decision: np.ndarray
    """answer or review. Predictions cannot show that an image is OOD, so none is rejected."""


@dataclass(eq=False, repr=False)
class FittedCalibrator:
    """A calibrator of another framework's predictions. Get one from `tst_utils.fit` or `tst_utils.load_calibrator`."""

    postprocessor: Postprocessor
    classes: tuple[str, ...]
    method: str
    """The calibrator's name. `base` means that nothing was changed."""
    held_out: HeldOut | None
    form: PredictionForm
    """How the predictions that it was fitted on were read, and so how new ones are."""
    choice: str
    """The table behind the choice, as text."""

    @property
    def thresholds(self) -> Thresholds:
        return self.postprocessor.thresholds

    @property
    def guaranteed(self) -> bool:
        """Whether it has a promise that holds. It may hold by reviewing a class, or by listing every class."""
        return self.thresholds.guaranteed

    def with_thresholds(self, thresholds: Thresholds, held_out: HeldOut) -> Self:
        return replace(self, postprocessor=replace(self.postprocessor, thresholds=thresholds), held_out=held_out)

    def predict_proba(self, predictions: Any, *, kind: PredictionKind = "auto") -> np.ndarray:
        """Probabilities of (images, classes), for predictions of the kind that it was fitted on or of this `kind`."""
        return self.decide(predictions, kind=kind).probabilities

    def decide(self, predictions: Any, *, kind: PredictionKind = "auto") -> Answers:
        output = self.run(self.form.given(predictions, kind, self.classes))
        label, decision = likeliest(output.probabilities), np.array(DECISIONS)[output.decision]
        return Answers(output.probabilities, label, output.abstain, output.shortlist, decision)

    def run(self, given: GivenPredictions) -> BatchOutput:
        return self.postprocessor(self.form.log_probabilities(given, self.classes))

    def read(
        self, path: Path, settings: Settings, with_labels: bool = False, with_groups: bool = False
    ) -> GivenPredictions:
        """New predictions from a file, read as those that it was fitted on were."""
        if path.is_dir() or is_image(path):
            raise TstError(f"The model was calibrated from predictions, so it takes a file of them, not {path}.")
        given = read_new(path, self.classes, self.form, PredictionSettings.of(settings), with_labels, with_groups)
        say(printable(given.description))
        return given

    @classmethod
    def open(cls, folder: Path, trust: Trust) -> Self:
        record = read_record(folder)
        if "predictions" not in record:
            raise TstError(f"{folder} holds a model that takes images. Open it with tst_utils.load.")
        postprocessor, held_out = load_postprocessor(folder, record, trust), load_held_out(folder, record)
        form = PredictionForm.from_dict(record["predictions"])
        return cls(postprocessor, tuple(record["classes"]), record["method"], held_out, form, record.get("choice", ""))

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very calibrator already."""
        write_new_folder(Path(folder), lambda scratch: self.write(scratch, {}))

    def write(self, folder: Path, origin: Record) -> None:
        parts = {"predictions": asdict(self.form), **save_postprocessor(folder, self.postprocessor, len(self.classes))}
        parts |= {"choice": self.choice, "origin": origin}
        write_record(folder, self.method, self.classes, self.thresholds, self.held_out, parts)


AnyModel = CalibratedModel | FittedCalibrator
Model = TypeVar("Model", bound=AnyModel)


def held_out_for(purpose: str, model: AnyModel) -> HeldOut:
    if model.held_out is None:
        raise TstError(f"{NO_HELD_OUT}, and {purpose} needs them. {RECALIBRATE}")
    return model.held_out


def with_promise(model: Model, settings: PromiseSettings, shares: "ShareChange | None" = None) -> Model:
    """The model with the promise that the settings ask for, proved anew on the figures that it stores.

    For new class `shares` it gets a bias, and its held-out images are thinned to those shares.
    """
    if not (settings.changes_promise or shares):
        return model
    held_out, earlier = held_out_for("a change of thresholds", model), model.thresholds
    if shares:
        held_out = shares.applied_to(held_out)
        earlier = replace(earlier, class_bias=(shares.bias + earlier.class_bias).tolist())
    thresholds = ThresholdSetter(settings.promise(earlier.promise), held_out, model.classes, warn).applied_to(earlier)
    return cast(Model, model.with_thresholds(thresholds, held_out))


def save_model(model: AnyModel, folder: Path, overwrite: bool) -> None:
    """Save into a folder that `check_new_model` has passed. With `overwrite`, an earlier model there makes room."""
    if overwrite:
        write_new_folder(folder, model.save, lambda: remove_model(folder))
    else:
        model.save(folder)
