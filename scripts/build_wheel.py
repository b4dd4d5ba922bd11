#!/usr/bin/env python3
"""Pack the two built programs into a wheel, which takes libtorch from the pinned torch."""

import argparse
import base64
import hashlib
import platform
import stat
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The worker's search path for libraries is this, and then the place of the build.
INSTALLED_LIBRARIES = b"$ORIGIN/../lib/plimsoll/torch/lib"
ENTRY_POINTS = """[console_scripts]
plimsoll = plimsoll:plimsoll
plimsoll-worker = plimsoll:worker
"""


def metadata(version: str, torch_version: str) -> str:
    return f"""Metadata-Version: 2.4
Name: plimsoll
Version: {version}
Summary: A text-generation server that does not run out of GPU memory
License-Expression: Apache-2.0
License-File: LICENSE
Requires-Python: >=3.10
Requires-Dist: torch=={torch_version}
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text(encoding="utf-8")}"""


def platform_tag() -> str:
    """The programs need a glibc as new as the one that they were built with."""
    _, glibc = platform.libc_ver()
    return f"manylinux_{glibc.replace('.', '_')}_{platform.machine()}"


def record_line(name: str, contents: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).rstrip(b"=")
    return f"{name},sha256={digest.decode()},{len(contents)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of the two programs")
    parser.add_argument("output", type=Path, help="the folder for the wheel")
    parser.add_argument("version")
    parser.add_argument("torch_version")
    arguments = parser.parse_args()

    # On another machine, the place of the build could be anyone's.
    worker = (arguments.programs / "plimsoll-worker").read_bytes()
    worker = worker.replace(INSTALLED_LIBRARIES + b":", INSTALLED_LIBRARIES + b"\0")
    tag = f"py3-none-{platform_tag()}"
    info = f"plimsoll-{arguments.version}.dist-info"
    wheel_file = f"Wheel-Version: 1.0\nGenerator: plimsoll\nRoot-Is-Purelib: false\nTag: {tag}\n"
    files = {
        "plimsoll/__init__.py": (ROOT / "deploy/launcher.py").read_bytes(),
        "plimsoll/bin/plimsoll": (arguments.programs / "plimsoll").read_bytes(),
        "plimsoll/bin/plimsoll-worker": worker,
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
        f"{info}/METADATA": metadata(arguments.version, arguments.torch_version).encode(),
        f"{info}/WHEEL": wheel_file.encode(),
        f"{info}/entry_points.txt": ENTRY_POINTS.encode(),
    }
    record = "".join(record_line(name, contents) for name, contents in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"plimsoll-{arguments.version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, contents in files.items():
            entry = zipfile.ZipInfo(name)
            mode = 0o755 if name.startswith("plimsoll/bin/") else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            wheel.writestr(entry, contents, zipfile.ZIP_DEFLATED)
    print(path)


if __name__ == "__main__":
    main()
