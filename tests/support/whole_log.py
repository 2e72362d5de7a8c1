"""Makes llama.cpp's programs print all of their log before they exit. The C file beside this says why."""

import atexit
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.support.programs import program

# Taken on import, since some tests have a temporary folder of their own and check what is left in it.
_TEMPORARY = tempfile.gettempdir()


@cache
def whole_log_settings():
    """Gives the environment variables to run one with."""
    if sys.platform != "linux":
        return {}
    folder = tempfile.mkdtemp(dir=_TEMPORARY)
    atexit.register(shutil.rmtree, folder)
    library = f"{folder}/whole_log.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": library}
