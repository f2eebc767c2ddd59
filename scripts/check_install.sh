#!/usr/bin/env bash
# Install a wheel or a git URL into a new venv outside the checkout, and run the product there on one and two processes.
set -euo pipefail

source=$1
[ ! -f "$source" ] || source=$(realpath "$source")
two_processes=$(realpath "$(dirname "$0")/../accelerate_configs/cpu_2proc.yaml")
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
cd "$place"

"${PYTHON:-python3}" -m venv venv
venv/bin/python -m pip install --quiet --no-compile "$source"
export PATH="$place/venv/bin:$PATH" TST_CACHE_DIR="$place/cache" HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo
python -c 'import evaluate; assert evaluate.Metric'
test -z "$(find venv/lib/*/site-packages -maxdepth 1 -name evaluate.py -o -maxdepth 1 -name 'train_*.py')"

for processes in 1 2; do
  tst=(tst)
  [ "$processes" = 1 ] || tst=(accelerate launch --config_file "$two_processes" -m tst_utils)
  "${tst[@]}" demo --epochs 1 --limit 60 --out "$processes/demo"
  "${tst[@]}" study cnn --dataset demo --limit 60 --epochs 1 --seeds 0-1 --out "$processes/study"
  for folder in demo demo/calibrated demo/check-corrupted study; do
    test -s "$processes/$folder/report.html"
  done
  test -s "$processes/demo/calibrated/model.onnx"
done
echo "$source installs and runs."
