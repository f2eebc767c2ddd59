"""`tst serve`: answers over HTTP, until SIGTERM or Ctrl-C."""

import socket
from contextlib import suppress

from tst_utils.commands.served_model import (
    files_behind,
    open_for_many_images,
    warn_if_it_answers_nothing,
    with_local_folder,
)
from tst_utils.config.commands import ServeConfig
from tst_utils.console import say
from tst_utils.errors import TstError
from tst_utils.libraries import FOR_A_SERVER, require
from tst_utils.serving.log import LogWriter


def main(config: ServeConfig) -> None:
    require("`tst serve`", *FOR_A_SERVER)
    import uvicorn

    from tst_utils.serving.server import make_app

    config = with_local_folder(config)
    model = open_for_many_images(config.folder, config, config.device)
    warn_if_it_answers_nothing(model, config)
    with _listening(config.host, config.port) as listener:
        log = LogWriter(config.log, files_behind(config.folder)) if config.log else None
        server = uvicorn.Server(uvicorn.Config(make_app(model, config.queue, log), log_level="warning", ws="none"))
        host = f"[{config.host}]" if listener.family == socket.AF_INET6 else config.host
        with suppress(KeyboardInterrupt):  # uvicorn finishes its requests, and then raises the signal again.
            say(f"Serving on http://{host}:{listener.getsockname()[1]}. POST an image to /predict.")
            server.run([listener])
    say("Stopped.")


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise TstError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from error
    # Or each answer's body waits 40 ms for its header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
