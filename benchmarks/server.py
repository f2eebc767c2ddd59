"""`make bench-server`: `tst serve` under eight clients on loopback, beside `tst predict` on the same photos."""

import argparse
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.processes import run_tst
from benchmarks.serving import add_photos_flag, calibrated_resnet18, some_photos
from tst_utils.console import size_on_disk
from tst_utils.report.tables import Cell, Table

CLIENTS, ROUNDS = 8, 5
STRETCHES, STRETCH_REQUESTS = 10, 1000


def _ask(address: str, bodies: Sequence[bytes]) -> list[tuple[int, str | None]]:
    """The status and any id of each request. Each client keeps its connection."""

    def client(number: int) -> list[tuple[int, str | None]]:
        connection, answers = http.client.HTTPConnection(address), []
        for body in bodies[number::CLIENTS]:
            connection.request("POST", "/predict", body)
            response = connection.getresponse()
            answers.append((response.status, json.load(response).get("id")))
        connection.close()
        return answers

    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(itertools.chain.from_iterable(clients.map(client, range(CLIENTS))))


def _measure(model: Path, paths: list[Path], log: Path) -> list[list[Cell]]:
    command = [sys.executable, "-m", "tst_utils", "serve", model, "--port", 0, "--log", log, "--device", "cpu"]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            [address] = re.findall(r"http://([\d.]+:\d+)", server.stderr.readline())
            bodies, answers, rates = [path.read_bytes() for path in paths], [], []
            for _ in range(ROUNDS):
                # Neither rate has the start of its process in it.
                many, one = (run_tst("predict", model, *own, "--device", "cpu").seconds for own in (paths, paths[:1]))
                started = time.perf_counter()
                answers += _ask(address, bodies)
                rates.append((len(paths) / (time.perf_counter() - started), (len(paths) - 1) / (many - one)))
            bad = itertools.cycle([b"", b"no image", bodies[0][: len(bodies[0]) // 2]])
            mixed = [bodies[number % len(bodies)] if number % 10 else next(bad) for number in range(STRETCH_REQUESTS)]
            memory = []
            for _ in range(STRETCHES):
                answers += _ask(address, mixed)
                memory.append(psutil.Process(server.pid).memory_info().rss)
        finally:
            server.terminate()
    ratios, (served, predicted) = (
        [ours / theirs for ours, theirs in rates],
        map(statistics.median, zip(*rates, strict=True)),
    )
    given, logged = {id for _, id in answers if id}, {json.loads(line)["id"] for line in log.read_text().splitlines()}
    return [
        ["Images a second", f"{served:.0f}, against {predicted:.0f} of `tst predict`"],
        [
            "Their ratio",
            f"{statistics.median(ratios):.2f}; {ROUNDS} rounds from {min(ratios):.2f} to {max(ratios):.2f}",
        ],
        [f"Memory after each {STRETCH_REQUESTS:,} requests", ", ".join(map(size_on_disk, memory))],
        ["Statuses", str({status: len(list(own)) for status, own in itertools.groupby(sorted(s for s, _ in answers))})],
        ["Answers that the log lacks", f"{len(given - logged)} of {len(given):,}"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_photos_flag(parser)
    with tempfile.TemporaryDirectory() as scratch:
        photos, paths = some_photos(Path(scratch), parser.parse_args().photos)
        rows = _measure(calibrated_resnet18(Path(scratch), photos)[0], paths, Path(scratch, "log.jsonl"))
    print(Table("server", f"A ResNet-18 under {CLIENTS} clients", ["What", "Measured"], rows).markdown())


if __name__ == "__main__":
    main()
