"""The docs' route with pip. It downloads torch, so only `make test-wheel` runs it."""

import shutil
import subprocess

from test_packages import assert_serves, wheel_and_environment


def test_pip_installs_programs_that_serve(tmp_path):
    wheel, environment = wheel_and_environment(tmp_path)
    subprocess.run([environment / "bin/pip", "install", wheel], cwd=tmp_path, check=True)
    assert_serves(environment, tmp_path)
    shutil.rmtree(environment)
