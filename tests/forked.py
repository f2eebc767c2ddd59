"""Scripts in processes of their own, forked from one that has loaded torch, which saves seconds on each."""

import multiprocessing
import os
import resource
import runpy
import signal
import sys

from helpers import ROOT

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["helpers", "tst_utils.scripts.train_base", "tst_utils.scripts.train_head", "torch._dynamo"]
)


class Script:
    """A running `python FILE WORDS...`. `output` has both of its streams."""

    def __init__(self, *words, cwd=ROOT, most_file_bytes=None):
        reader, writer = SERVER.Pipe(duplex=False)
        with reader, writer:
            arguments = list(map(str, words)), cwd, dict(os.environ), most_file_bytes, writer
            self.process = SERVER.Process(target=_run, args=arguments, daemon=True)
            self.process.start()
            self.output = os.fdopen(os.dup(reader.fileno()))

    def finish(self, status=0):
        """The output that has not been read, once the script has ended with this status."""
        with self.output:
            text = self.output.read()
        self.process.join()
        assert self.process.exitcode == status, text
        return text


def _run(words, cwd, variables, most_file_bytes, pipe):
    for stream in (1, 2):
        os.dup2(pipe.fileno(), stream)
    os.chdir(cwd)
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    if most_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_file_bytes,) * 2)
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")
