from tst_utils.commands.startup import new_runtime, start_runtime

__all__ = ["new_runtime", "start_runtime"]
