import contextlib
import csv
import http.server
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import zlib
from pathlib import Path

import numpy as np
import xxhash
import yaml
from PIL import Image
from safetensors.numpy import load_file

import tst_utils
from tst_utils.cli import run_command

ROOT = Path(__file__).parent.parent
TINY = ("--dataset", "demo", "--model", "cnn", "--batch-size", 32)
QUICK_HEAD = ("--latent-dim", 8, "--seeds", "0-1", "--epochs", 2, "--lr", 3e-3)
QUICK_EVALUATION = ("--shift", "none", "--ood", "none", "--resamples", 100)
NO_PROMISE = ("--error-rate", "none")
# A model that is proved in bf16 gets no ONNX model. That saves seconds where a test never serves what it calibrates.
NO_ONNX = ("--precision", "bf16")
LAUNCH = (sys.executable, "-m", "accelerate.commands.launch")
LAUNCH_TWO = (*LAUNCH, "--config_file", "accelerate_configs/cpu_2proc.yaml")


def call_tst(command, *words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run_command(command, [str(word) for word in words], f"tst {command}")
    return subprocess.CompletedProcess(words, status, out.getvalue(), err.getvalue())


def run_tst(command, *words, status=None):
    """Tiny data proves no error rate. By default a command that says so must end with 4, and any other with 0."""
    result = call_tst(command, *words)
    unproved = command in ("calibrate", "export") and "The model answers nothing" in result.stdout
    assert result.returncode == (4 * unproved if status is None else status), result.stderr
    return result


def refusal(command, *words):
    """The message of a command that must end as a user's mistake."""
    result = call_tst(command, *words)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr[result.stderr.index("error: ") :]


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    return subprocess.Popen([str(word) for word in words], **pipes | options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, err
    return subprocess.CompletedProcess(process.args, status, out, err)


def results(folder):
    """results.csv by (model, seed, mc_samples, data, metric)."""
    with (folder / "results.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["model", "seed", "mc_samples", "data", "metric", "value"]
    return {tuple(row[:5]): float(row[5]) for row in rows}


def study_results(folder):
    """A study's or a comparison's results.csv by (base, model, seed, mc_samples, data, metric)."""
    with (folder / "results.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["base", "model", "seed", "mc_samples", "data", "metric", "value"]
    assert len({tuple(row[:6]) for row in rows}) == len(rows)
    return {tuple(row[:6]): float(row[6]) for row in rows}


def mean_result(folder, model, data, metric, mc_samples=""):
    wanted = (model, mc_samples, data, metric)
    return np.mean([value for (name, _, *rest), value in results(folder).items() if (name, *rest) == wanted])


def load_run(run):
    from tst_utils.config.stages import EvalConfig
    from tst_utils.plugins import Trust
    from tst_utils.training.features import LoadedRun
    from tst_utils.training.run import Run
    from tst_utils.training.runtime import Runtime

    return LoadedRun(Run.open(run), EvalConfig(run=run), Runtime(), Trust(everything=True))


def overconfident_logits(images=3000, classes=5, temperature=3, seed=0):
    """With labels that are drawn from the logits over `temperature`."""
    generator = np.random.default_rng(seed)
    truth = 2 * generator.standard_normal((images, classes))
    return temperature * truth, (truth + generator.gumbel(size=truth.shape)).argmax(1)


def doc_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def assert_each_table_is_its_own(report):
    tables = [file.read_text().split("\n\n")[:2] for file in report.glob("tables/**/*.md")]
    for texts in zip(*tables, strict=True):  # The titles, and then the grids.
        assert len(set(texts)) == len(tables), [text for text in texts if texts.count(text) > 1]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def same_tensors(one, other, tolerance=0.0):
    import torch

    torch.testing.assert_close(load_file(one), load_file(other), rtol=0, atol=tolerance)


def tensorboard_steps(folder, tag="val/loss"):
    """The steps that TensorBoard's own reader shows."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as ordered:
        # It reads files in order of name, which is that of time unless, as in a test, two begin within a second.
        for number, file in enumerate(sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime_ns)):
            Path(ordered, f"events.out.tfevents.{number:03}").symlink_to(file)
        return [event.step for event in EventAccumulator(ordered, {"scalars": 0}).Reload().Scalars(tag)]


def random_images(count, side=32, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), dtype=np.uint8)


def encode(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def write_images(root, *names):
    """Small random ones, which differ by their names."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode(random_images(1, 8, zlib.crc32(name.encode()))[0]))
    return root


def write_class_folders(folder, per_class, classes=("Trouser", "Sandal", "Coat"), part="test", skip=0):
    """Real images of the demo's classes."""
    from tst_utils.data.datasets import demo_source

    source = demo_source(part)
    for name in classes:
        rows = np.flatnonzero(source.labels == source.classes.index(name))[skip : skip + per_class]
        (folder / name).mkdir(parents=True)
        for row, pixels in zip(rows, source.load(rows, None, None)[0].read(0, len(rows)), strict=True):
            Image.fromarray(pixels).save(folder / name / f"{row:04}.png")
    return folder


@contextlib.contextmanager
def loopback_server(respond):
    """`respond(request)` gives a status, headers and a body. A Content-Length among the headers may promise more.

    A status of 0 drops the connection.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            if not status:
                return
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def saved_timm(folder, classes, **model_args):
    import timm
    from timm.models._hub import save_for_hf

    network = timm.create_model("test_resnet", num_classes=classes, **model_args).eval()
    save_for_hf(network, folder, model_args=model_args, safe_serialization=True)
    return network, f"timm:local-dir:{folder}"


def training(images, run, epochs=1):
    return "train-base", "--model", "cnn", "--dataset", images, "--epochs", epochs, "--out", run


def as_released(run):
    """Without what the release did not record."""
    record = yaml.safe_load((run / "config.yaml").read_text())
    del record["files"], record["model_files"], record["settings"]["checkpoint_minutes"]
    (run / "config.yaml").write_text(yaml.safe_dump(record))
    (run / "trained-on.npy").unlink()


def record_of(folder):
    return yaml.safe_load((folder / "calibrated.yaml").read_text())


def edit_record(folder, change):
    """`change` alters the record of a calibrated model in place."""
    record = record_of(folder)
    change(record)
    (folder / "calibrated.yaml").write_text(yaml.safe_dump(record, sort_keys=False))


def image_counts(folder):
    """The size of each set in a folder's report."""
    return json.loads((folder / "evaluation.json").read_text())["images"]


def fingerprint(image):
    """The number by which stored files know an image of the model's input size."""
    pixels = image if isinstance(image, np.ndarray) else np.asarray(Image.open(image).convert("RGB"))
    return xxhash.xxh3_64_intdigest(pixels.tobytes())


def calibration_images(folder):
    """The fingerprints of the images that fitted a calibrated model or set its thresholds."""
    return set(load_file(folder / "held-out.safetensors")["fingerprints"].tolist())


def set_aside(folder, files):
    """The files, all grey and of the model's input size, that set a calibrated model's thresholds."""
    held_out = load_file(folder / "held-out.safetensors")
    stored = np.c_[held_out["signal/brightness"], held_out["signal/contrast"]]
    own = np.array([(np.mean(Image.open(file)), np.std(Image.open(file))) for file in files])
    gaps = np.abs(stored[:, None] - own).max(2)
    assert gaps.min(1).max() < 1e-3
    return [files[row] for row in gaps.argmin(1)]


def in_pytorch(folder):
    """A calibrated model that runs from its weights, as on a GPU: a copy whose record names no ONNX model."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()) as said:
        copy = shutil.copytree(folder, Path(scratch, "model"))
        edit_record(copy, lambda record: record.pop("onnx"))
        model = tst_utils.load(copy, device="cpu", trust_code=True)
    assert "runs in PyTorch" in said.getvalue()
    return model


def stored_backbone(folder):
    from tst_utils.models.build import load_backbone

    return load_backbone(record_of(folder)["backbone"], folder)


def assert_onnx_agrees(model, path, files):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {"pixels": np.stack([model.preprocess(file) for file in files])})
    probabilities, abstain, _, ood, decision, shortlist, *of_the_rule = outputs
    facts = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    answers = [model.predict(file) for file in files]
    np.testing.assert_allclose(probabilities, [list(answer.probabilities.values()) for answer in answers], atol=1e-4)
    assert list(zip(abstain, ood, strict=True)) == [(answer.abstain, answer.ood) for answer in answers]
    assert [facts["decisions"][code] for code in decision] == [answer.decision for answer in answers]
    assert shortlist.tolist() == [[name in answer.shortlist for name in model.classes] for answer in answers]
    assert [answer.unusual for answer in answers] == (of_the_rule[1].tolist() if of_the_rule else [None] * len(files))
    assert (tuple(facts["classes"]), facts["promise"]["guaranteed"]) == (model.classes, model.guaranteed)


# What no command reaches at a sane cost. Tests of serving, calibrating and checking use no other inner name.


def serve_in_batches(monkeypatch, size):
    """Make PyTorch on a CPU run full batches of this size, as it does on a GPU."""
    monkeypatch.setattr("tst_utils.serving.torch_backend.TorchBackend.batch", size)


def held_out_rows(count):
    """The rows of so many different predictions that `tst calibrate` holds out, and reports on."""
    from tst_utils.config.commands import Promise
    from tst_utils.decisions.guarantee import divide_pool

    return divide_pool(Promise(0.05), np.ones(count, bool), 0, least=0.5)[1]


def streamed(calibrator, batches):
    """What a check keeps of batches of (logits, labels), which it sees one at a time."""
    from tst_utils.evaluation import monitor

    stats = monitor.StreamingStats(calibrator, sum(len(labels) for _, labels in batches))
    for logits, labels in batches:
        stats.add(monitor.Batch(calibrator.postprocessor(logits), labels, str))
    return stats
