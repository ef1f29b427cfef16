"""Running a script in an interpreter that cannot import one module."""

import json
import subprocess
import sys

# `None` in sys.modules makes an import fail.
RUN_WITHOUT = """
import runpy, sys
sys.modules[sys.argv.pop(1)] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_without(module, script, *arguments):
    command = [sys.executable, "-c", RUN_WITHOUT, module, script, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
