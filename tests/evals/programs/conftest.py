import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def need_bubblewrap():
    """Skips a test unless bubblewrap itself works for a user. Most containers forbid its namespaces."""

    def need(**identity):
        program = shutil.which("bwrap") or pytest.skip("bubblewrap is not installed")
        command = [program, "--unshare-all", "--ro-bind", "/", "/", "true"]
        tried = subprocess.run(command, cwd="/", capture_output=True, text=True, **identity)
        return pytest.skip(f"bubblewrap may not run here: {tried.stderr.strip()}") if tried.returncode else program

    return need


@pytest.fixture(scope="session")
def bubblewrap(need_bubblewrap):
    return need_bubblewrap()
