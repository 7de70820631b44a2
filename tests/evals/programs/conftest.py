import shutil

import pytest


@pytest.fixture(scope="session")
def bubblewrap():
    return shutil.which("bwrap") or pytest.skip("bubblewrap is not installed")
