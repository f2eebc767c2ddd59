"""How a command's processes end. Each test puts its own code in the place of `tst cache`."""

import sys

import pytest
from helpers import LAUNCH_TWO, finish, start

SCRIPT = """
import atexit, os, sys, time
from tst_utils.cli import main
from tst_utils.cli.commands import COMMANDS
from tst_utils.cli.startup import new_runtime
{code}
COMMANDS["cache"] = COMMANDS["cache"][0], command
sys.argv[1:] = ["cache"]
main()
"""

# Gloo's thread must free a tensor, and is kept waiting for the interpreter's lock until Python shuts down.
LATE_GLOO = """
def exchange_late():
    import torch
    sys.setswitchinterval(60)
    group.allreduce([torch.ones(1)])
    until = time.monotonic() + 1
    while time.monotonic() < until:
        pass

def command(settings):
    global group
    atexit.register(exchange_late)
    new_runtime()
    group = sys.modules["torch.distributed"].new_group()
"""

OPEN_FILE = """
atexit.register(print, "a handler ran")

def command(settings):
    log = open(f"{__file__}.{os.getpid()}.log", "w")
    log.write("kept")
    command.log = log, command  # In a cycle, as a module's variables are with its functions.
    if "RANK" in os.environ:
        new_runtime()
"""

PEER_LEAVES = """
def command(settings):
    if not new_runtime().is_main:
        os._exit(0)
"""


def start_command(folder, code, processes=2):
    (script := folder / "command.py").write_text(SCRIPT.format(code=code))
    launcher = LAUNCH_TWO if processes == 2 else (sys.executable,)
    return start(*launcher, script)


def test_gloos_threads_cannot_abort_a_finished_command(tmp_path):
    assert "terminate called" not in finish(start_command(tmp_path, LATE_GLOO)).stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_exit_handlers_run_once_and_open_files_keep_their_text(tmp_path, processes):
    assert finish(start_command(tmp_path, OPEN_FILE, processes)).stdout.count("a handler ran") == processes
    assert [log.read_text() for log in tmp_path.glob("*.log")] == ["kept"] * processes


def test_a_process_that_loses_its_peer_at_the_end_fails(tmp_path):
    assert "in barrier" in finish(start_command(tmp_path, PEER_LEAVES), 1).stderr
