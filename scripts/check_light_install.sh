#!/usr/bin/env bash
# Make the light install of a wheel or a checkout in a new venv elsewhere, and run all that it promises.
set -euo pipefail

source=$(realpath "$1")
project=$(realpath "$(dirname "$0")/..")
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
cd "$place"

"${PYTHON:-python3}" -m venv venv
venv/bin/python -m pip install --quiet -r "$project/requirements-serve.txt"
venv/bin/python -m pip install --quiet --no-deps "$source"
megabytes=$(du -sm venv | cut -f1)
echo "The light install takes $megabytes MB."
test "$megabytes" -lt 400

export PATH="$place/venv/bin:$PATH" TST_CACHE_DIR="$place/cache"
cp -r "$project/tests/stored/v5/model-both" model
python - <<'PYTHON'
from pathlib import Path

import numpy as np
from PIL import Image

import tst_utils

random = np.random.default_rng(0)
for number in range(60):
    path = Path("photos", ("Coat", "Sandal")[number % 2], f"{number}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 256, (20, 20, 3), np.uint8)).save(path)
assert tst_utils.load("model").predict(path).decision

logits = 6 * random.standard_normal((1000, 4))
labels = (logits / 3 + random.gumbel(size=logits.shape)).argmax(1)
np.savez("given.npz", logits=logits, labels=labels)
assert tst_utils.fit(logits, labels).method == "temperature"
PYTHON

for model in model model/model.onnx; do
  test "$(tst predict "$model" photos --json | wc -l)" = 60
  tst check "$model" photos --out check
done
tst score given.npz --out score
tst calibrate --predictions given.npz --error-rate 0.4 --out calibrator
tst predict calibrator given.npz --csv answers.csv
for folder in check score calibrator; do
  test -s "$folder/report.html"
done
for command in demo train-base "study cnn" "calibrate --model timm:resnet18 --data photos --out new"; do
  read -ra words <<<"$command"
  grep "is not installed" <(tst "${words[@]}" 2>&1)
done
grep 'the extra `serve`' <(tst serve model 2>&1)
grep "is not installed" <(python -c "from tst_utils import CalibrationMetric" 2>&1)

pip install --quiet fastapi uvicorn python-multipart
python - <<'PYTHON'
import json
import re
import subprocess
from pathlib import Path
from urllib.request import urlopen

command = "tst serve model --port 0 --log answers.jsonl"
with subprocess.Popen(command.split(), stderr=subprocess.PIPE, text=True) as server:
    try:
        [address] = re.findall(r"http://[\d.]+:\d+", server.stderr.readline())
        for path in Path("photos").glob("*/*"):
            assert json.load(urlopen(f"{address}/predict", path.read_bytes()))["decision"]
    finally:
        server.terminate()
assert server.returncode == 0
PYTHON
tst check model answers.jsonl --json | grep '"n": 60'
echo "$source installs and runs without torch."
