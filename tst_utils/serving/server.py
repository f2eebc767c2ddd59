"""A calibrated model behind HTTP. Its memory is bounded by the size of a request, and by the number that may wait."""

import asyncio
import collections
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from tst_utils import limits
from tst_utils.console import warn
from tst_utils.errors import TstError
from tst_utils.machine import own_cores
from tst_utils.serving.log import LogWriter
from tst_utils.serving.model import CalibratedModel, ImageResult
from tst_utils.storage.migrations import Record
from tst_utils.version import VERSION

UPLOAD_SECONDS = 60
DISCARD_SECONDS = 2
LONGEST_NAME = 1000


class Workers:
    """Threads that answer images. Each takes as many of the waiting ones as fit in a batch, which on a CPU is one."""

    def __init__(self, model: CalibratedModel) -> None:
        self._model, self._pool = model, ThreadPoolExecutor(own_cores())
        self._waiting: collections.deque[tuple[bytes, Future[ImageResult]]] = collections.deque()

    async def answer(self, image: bytes) -> ImageResult:
        result: Future[ImageResult] = Future()
        result.set_running_or_notify_cancel()
        self._waiting.append((image, result))
        self._pool.submit(self._work)
        return await asyncio.wrap_future(result)

    def _work(self) -> None:
        taken: list[tuple[bytes, Future[ImageResult]]] = []
        with suppress(IndexError):
            while len(taken) < self._model.backend.batch:
                taken.append(self._waiting.popleft())
        try:
            results = self._model.answer_batch([image for image, _ in taken])
        except Exception as error:  # Each request raises it.
            for _, future in taken:
                future.set_exception(error)
        else:
            for (_, future), result in zip(taken, results, strict=True):
                future.set_result(result)


def make_app(model: CalibratedModel, queue: int, log: LogWriter | None) -> FastAPI:
    # Its pages of documents would have a browser fetch scripts from elsewhere.
    app = FastAPI(title="tst", version=VERSION, docs_url=None, redoc_url=None)
    workers, places = Workers(model), asyncio.Semaphore(queue)

    @app.get("/health")
    async def health() -> JSONResponse:
        facts = {"model": model.identity, "method": model.method, "classes": model.classes}
        return JSONResponse({"status": "ok", **facts, "guaranteed": model.guaranteed})

    @app.post("/predict")
    async def predict(request: Request) -> JSONResponse:
        body = request.stream()
        try:
            if places.locked():
                raise HTTPException(503, f"The queue of {queue} requests is full.", {"Retry-After": "1"})
            async with places:
                image, name = await _uploaded(request, body)
                return JSONResponse(recorded(await workers.answer(image), name))
        except TstError as error:
            warn(str(error))
            raise HTTPException(500, str(error)) from error
        except ClientDisconnect as error:
            raise HTTPException(400, "The upload broke off.") from error
        except HTTPException:
            await _discard(body)
            raise

    def recorded(result: ImageResult, name: str | None) -> Record:
        """The answer, which is in the log before it is given."""
        if result.problem:
            raise HTTPException(422, result.problem)
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        record = {"time": time} | model.record_of(result, name and name[:LONGEST_NAME], uuid.uuid4().hex)
        try:
            if log:
                log.add(record)
        except OSError as error:
            raise TstError(f"No answer is given, since the log cannot be written: {error.strerror}.") from error
        return record

    return app


async def _uploaded(request: Request, body: AsyncIterator[bytes]) -> tuple[bytes, str | None]:
    """The image in a request's body or in its form, and the name that the client gave it."""
    name = request.query_params.get("name")
    try:
        limits.REQUEST_BYTES.check("The request", int(request.headers.get("content-length", 0)))
        async with asyncio.timeout(UPLOAD_SECONDS):
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return b"".join([part async for part in _limited(body)]), name
            form = await MultiPartParser(request.headers, _limited(body), max_files=1, max_fields=100).parse()  # type: ignore[arg-type]
    except TstError as error:
        raise HTTPException(413, str(error)) from error
    except TimeoutError as error:
        raise HTTPException(408, f"The upload took over {UPLOAD_SECONDS} seconds.") from error
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"The form cannot be read. It must hold one file. {error}") from error
    if not (file := next((value for _, value in form.multi_items() if isinstance(value, UploadFile)), None)):
        raise HTTPException(400, "The form holds no file.")
    try:
        return await file.read(), name or file.filename
    finally:
        await form.close()


async def _limited(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    size = 0
    async for part in body:
        limits.REQUEST_BYTES.check("The request", size := size + len(part))
        yield part


async def _discard(body: AsyncIterator[bytes]) -> None:
    """Read on for a moment. A client that is still sending would see a broken connection, and not the reason."""
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(DISCARD_SECONDS):
            async for _ in body:
                pass
