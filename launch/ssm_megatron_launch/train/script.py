"""Runs someone else's script as `python SCRIPT` would, with the patches applied first."""

import os
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path

import ssm_megatron_patches
from ssm_megatron_launch.errors import UserError


def run_script(script: str, arguments: Sequence[str]) -> None:
    if not os.path.isfile(script):
        raise UserError(f"there is no script {script}" + "; flags come after the script" * script.startswith("-"))
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))  # a checkout's own Megatron must be the one patched
    try:
        ssm_megatron_patches.apply()
    except ssm_megatron_patches.PatchError as error:
        raise UserError(str(error)) from None

    main = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    main.__spec__ = __spec__  # a process that the script spawns imports this module in the script's place
    os.environ[_SCRIPT] = main.__file__
    sys.modules["__main__"] = main
    exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))


_SCRIPT = "SSM_MEGATRON_SCRIPT"  # the script may have changed folder or `sys.argv` by then

if __name__ == "__mp_main__":
    ssm_megatron_patches.apply()
    globals().update(runpy.run_path(os.environ[_SCRIPT], run_name=__name__))
