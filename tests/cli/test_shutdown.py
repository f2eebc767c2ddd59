"""How a command's processes end. Each test puts its own code in the place of `tst cache`."""

import sys

import pytest
from helpers import LAUNCH_TWO, finish, start

SCRIPT = """
import atexit, os, sys, time
from tst_utils.cli import main
from tst_utils.cli.commands import COMMANDS
from tst_utils.commands.startup import new_runtime
{code}
COMMANDS["cache"] = COMMANDS["cache"][0], "__main__:command"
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
    leave_a_file_open()
    atexit.register(exchange_late)
    new_runtime()
    group = sys.modules["torch.distributed"].new_group()
"""

OPEN_FILE = """
atexit.register(print, "a handler ran")

def leave_a_file_open():
    log = open(f"{__file__}.{os.getpid()}.log", "w")
    log.write("kept")
    command.log = log, command  # In a cycle, as a module's variables are with its functions.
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


def assert_ended_well(folder, code, processes):
    result = finish(start_command(folder, OPEN_FILE + code, processes))
    assert "terminate called" not in result.stderr
    assert result.stdout.count("a handler ran") == processes
    assert [log.read_text() for log in folder.glob("*.log")] == ["kept"] * processes


def test_exit_handlers_run_once_and_open_files_keep_their_text(tmp_path):
    assert_ended_well(tmp_path, "command = lambda settings: leave_a_file_open()", 1)


@pytest.mark.slow
def test_gloos_threads_cannot_abort_a_finished_command_and_its_handlers_and_files_fare_as_well(tmp_path):
    assert_ended_well(tmp_path, LATE_GLOO, 2)


@pytest.mark.slow
def test_a_process_that_loses_its_peer_at_the_end_fails(tmp_path):
    assert "in barrier" in finish(start_command(tmp_path, PEER_LEAVES), 1).stderr
