import concurrent.futures
import http.client
import json
import re
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import requests
import uvicorn
from helpers import finish, refusal, run_tst, start

import tst_utils
from tst_utils import limits
from tst_utils.commands.serve import _listening
from tst_utils.serving import server
from tst_utils.serving.log import LogWriter


@contextmanager
def serving(model, log=None, queue=16):
    app = server.make_app(model, queue, log and LogWriter(log, iter(())))
    with _listening("127.0.0.1", 0) as listener:
        running = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            running.should_exit = True
            thread.join()


@pytest.fixture
def photos(calibrated):
    return sorted(calibrated.parent.glob("new/*/*"))


def lines_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("batch", [1, 4])
def test_eight_clients_get_their_own_answers_and_each_is_in_the_log(calibrated, photos, tmp_path, monkeypatch, batch):
    model, log = tst_utils.load(calibrated), tmp_path / "logs/answers.jsonl"
    monkeypatch.setattr(type(model.backend), "batch", batch)

    def ask(number):
        image = photos[number].read_bytes()[: None if number % 10 else 80]
        sent = {"files": {"file": (f"{number}.png", image)}} if number % 2 else {"data": image}
        return requests.post(f"{url}/predict", **sent)

    with serving(model, log) as url, concurrent.futures.ThreadPoolExecutor(8) as clients:
        assert requests.get(f"{url}/health").json()["classes"] == list(model.classes)
        responses = list(clients.map(ask, range(100)))
    assert [response.status_code for response in responses] == [422, *[200] * 9] * 10
    assert "truncated" in responses[0].json()["detail"]
    answers = {number: response.json() for number, response in enumerate(responses) if response.ok}
    for number, answer in answers.items():
        assert answer["probabilities"] == pytest.approx(model.predict(photos[number]).probabilities, abs=1e-5)
        assert answer["path"] == (f"{number}.png" if number % 2 else None)
    assert {line["id"]: line for line in lines_of(log)} == {answer["id"]: answer for answer in answers.values()}
    assert len(lines_of(log)) == tst_utils.check(model, log)["independent"] == 90


def test_bad_requests_get_a_status_and_a_reason(calibrated, photos, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_BYTES", limits.Limit(100_000, "bytes"))
    monkeypatch.setattr(server, "UPLOAD_SECONDS", 0.5)
    monkeypatch.setattr(server, "DISCARD_SECONDS", 0.5)
    image, form = photos[0].read_bytes(), {"Content-Type": "multipart/form-data; boundary=x"}
    with serving(tst_utils.load(calibrated), queue=1) as url:
        for status, reason, sent in [
            (422, "empty", {}),
            (422, "not an image", {"json": {"image": "a.png"}}),
            (413, "100,000 bytes", {"data": bytes(3_000_000)}),
            (413, "100,000 bytes", {"data": iter([bytes(60_000)] * 9)}),
            (413, "100,000 bytes", {"files": {"file": bytes(200_000)}}),
            (400, "one file", {"files": {"a": image, "b": image}}),
            (400, "no file", {"files": {"a": (None, "text")}}),
            (400, "cannot be read", {"data": image, "headers": form}),
        ]:
            response = requests.post(f"{url}/predict", **sent)
            assert (response.status_code, reason in response.json()["detail"]) == (status, True)
        stalled = http.client.HTTPConnection(url.removeprefix("http://"))
        stalled.request("POST", "/predict", headers={"Content-Length": "10"})
        assert stalled.getresponse().status == 408
        stalled.close()
        assert requests.post(f"{url}/predict?name=a", data=image).json()["path"] == "a"  # Each gave its place back.


def test_a_full_queue_gets_503(calibrated, photos, monkeypatch):
    model, entered, go_on = tst_utils.load(calibrated), threading.Event(), threading.Event()
    answer = model.answer_batch
    monkeypatch.setattr(model, "answer_batch", lambda images: entered.set() or (go_on.wait() and answer(images)))
    with serving(model, queue=1) as url, concurrent.futures.ThreadPoolExecutor() as clients:
        first = clients.submit(requests.post, f"{url}/predict", photos[0].read_bytes())
        entered.wait()
        second, health = requests.post(f"{url}/predict", photos[0].read_bytes()), requests.get(f"{url}/health")
        go_on.set()
    assert (first.result().status_code, second.status_code, health.status_code) == (200, 503, 200)


def test_a_log_is_continued_and_rotated_and_no_answer_goes_without_it(calibrated, photos, tmp_path):
    log, image = tmp_path / "log.jsonl", photos[0].read_bytes()
    log.write_text('{"time": "cut sho')
    with serving(tst_utils.load(calibrated), log) as url:
        first = requests.post(f"{url}/predict", image).json()
        assert json.loads(log.rename(tmp_path / "old.jsonl").read_text().splitlines()[1]) == first
        assert [requests.post(f"{url}/predict", image).json()] == lines_of(log) != [first]
        log.unlink()
        log.mkdir()
        assert "log cannot be written" in requests.post(f"{url}/predict", image).json()["detail"]
    assert "not whole" in run_tst("check", calibrated, tmp_path / "old.jsonl").stderr


def test_a_taken_port_and_another_file_are_refused(calibrated, tmp_path):
    (tmp_path / "notes.jsonl").write_text('{"mine": 1}\n')
    assert "not from `tst serve`" in refusal("serve", calibrated, "--port", 0, "--log", tmp_path / "notes.jsonl")
    with _listening("127.0.0.1", 0) as taken:
        assert "Cannot listen" in refusal("serve", calibrated, "--port", taken.getsockname()[1])


@pytest.mark.slow
def test_sigterm_lets_a_request_finish(calibrated, photos, tmp_path):
    process = start(
        sys.executable, "-m", "tst_utils", "serve", calibrated, "--port", 0, "--log", tmp_path / "log.jsonl"
    )
    try:
        address, image = re.search(r"http://(127.0.0.1:\d+)", process.stderr.readline())[1], photos[0].read_bytes()
        connection = http.client.HTTPConnection(address)
        connection.request("POST", "/predict", image[:50], {"Content-Length": str(len(image))})
        assert requests.get(f"http://{address}/health").ok
        process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        connection.send(image[50:])
        assert [json.load(connection.getresponse())] == lines_of(tmp_path / "log.jsonl")
        finish(process)
    finally:
        process.kill()
