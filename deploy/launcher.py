"""The commands of Plimsoll's wheel. Each replaces Python with the program of the same name."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def launch(name: str) -> None:
    # Importing torch would take seconds, and only its libraries are needed.
    torch = find_spec("torch")
    if torch and torch.submodule_search_locations:
        libraries = [str(Path(folder, "lib")) for folder in torch.submodule_search_locations]
        libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def plimsoll() -> None:
    launch("plimsoll")


def worker() -> None:
    launch("plimsoll-worker")
