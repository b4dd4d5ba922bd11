"""Installed programs, away from the checkout and from the libtorch that they were built with."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from deploying import Failed, run
from servers import BINARY, ROOT, serving

TINY = ROOT / "tests/models/tiny"


def assert_serves(prefix, folder, libraries=None):
    """The worker must take its libraries from under `libraries`, or else under `prefix`."""
    shutil.copytree(TINY, folder / "tiny")
    with serving(folder, "tiny", "--device=cpu", binary=prefix / "bin/plimsoll") as server:
        answer = server.openai.completions.create(
            model="tiny", prompt="Hi", max_tokens=5, temperature=0
        )
        maps = Path(f"/proc/{server.status()['workers'][0]['pid']}/maps").read_text().split()
    loaded = {
        path
        for path in maps
        if any(name in path for name in ["libtorch", "libc10", "libgomp", "libcu"])
    }
    assert (
        answer.usage.completion_tokens == 5
        and loaded
        and all(path.startswith(str(libraries or prefix)) for path in loaded)
    )


def test_an_installed_prefix_serves(images, tmp_path):
    assert_serves(images / "worker-cpu/usr/local", tmp_path)


def test_the_archive_serves_wherever_it_is_unpacked_and_says_when_libtorch_is_gone(tmp_path):
    run("make", "dist", f"DIST={tmp_path}", "CUDA=0", cwd=ROOT)
    [archive] = tmp_path.glob("*.tar.gz")
    run("tar", "--extract", "--file", archive, cwd=tmp_path)
    prefix = (tmp_path / archive.name.removesuffix(".tar.gz")).rename(tmp_path / "moved")
    assert_serves(prefix, tmp_path)
    assert (prefix / "share/doc/plimsoll/LICENSE").exists()

    archive.unlink()
    shutil.rmtree(prefix / "lib")
    for command in [["serve", "--model", TINY], ["doctor"]]:
        with pytest.raises(Failed, match=r"cannot load libtorch.*make install"):
            run(prefix / "bin/plimsoll", *command)


def wheel_and_environment(folder):
    run("make", "wheel", f"DIST={folder}", "CUDA=0", cwd=ROOT)
    [wheel] = folder.glob("*.whl")
    run(sys.executable, "-m", "venv", folder / "venv")
    return wheel, folder / "venv"


def test_the_wheel_serves_from_a_new_environment_with_the_torch_that_is_there(tmp_path):
    """`make test-wheel` has pip install torch too, which takes gigabytes."""
    wheel, environment = wheel_and_environment(tmp_path)
    run(environment / "bin/pip", "install", "--no-deps", "--no-index", wheel)
    with pytest.raises(Failed, match="cannot load libtorch"):
        run(environment / "bin/plimsoll", "serve", TINY)
    with pytest.raises(Failed, match="requires torch"):
        run(environment / "bin/pip", "check")

    libtorch = Path(os.environ["LIBTORCH"]).resolve()
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "torch").symlink_to(libtorch)
    assert_serves(environment, tmp_path, libraries=libtorch.parent)


def test_the_scheduler_comes_without_libtorch_and_says_how_to_get_a_worker(images):
    prefix = images / "scheduler/usr/local"
    assert not (prefix / "lib").exists()
    with pytest.raises(Failed, match=r"cannot run plimsoll-worker.*make install"):
        run(prefix / "bin/plimsoll", "serve", "--model", TINY, env={"PATH": str(prefix / "bin")})


def test_bash_completes_commands_and_flags(images):
    script = images / "scheduler/usr/local/share/bash-completion/completions/plimsoll"
    for words, expected in [(["doc"], "doctor"), (["serve", "--quan"], "--quantize")]:
        line = f"COMP_WORDS=(plimsoll {' '.join(words)}) COMP_CWORD={len(words)}"
        assert (
            run(
                "bash",
                "-c",
                f"source {script}; {line}; _plimsoll plimsoll {words[-1]}; echo $COMPREPLY",
            )
            == expected + "\n"
        )
    assert all("doctor" in run(BINARY, "completions", shell) for shell in ["zsh", "fish"])
