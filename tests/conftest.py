import fcntl
import hashlib
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers.harness import Run, small_config, write_story
from helpers.s3_server import S3Server

os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_DEFAULT_REGION="us-east-1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "APPRISE_"))]:
    del os.environ[name]  # a developer's own accounts
os.environ.update(GOMP_SPINCOUNT="1000")  # there are more tests at once than cores
os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2")  # the same products and default precision on any processor
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NIGHTRUN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("XDG_STATE_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(scope="session")
def reference_data():
    """Third-party corpora and models that the repository does not carry."""
    folder = Path(os.environ.get("NIGHTRUN_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no reference data: set NIGHTRUN_TEST_DATA to its folder")
    return folder


@pytest.fixture(scope="session")
def s3_server():
    server = S3Server()
    os.environ.update(server.environment)  # for good: a client that outlives a test must never turn to AWS
    yield server
    server.close()


@pytest.fixture
def s3(s3_server):
    """A fresh bucket on loopback, which this process and its children reach as `s3.url`."""
    with s3_server.bucket() as bucket:
        yield bucket


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives a folder that all of xdist's processes share, and whether this is the one to fill it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    @contextmanager
    def hold(name):
        with (root / f"{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if is_new := not (root / f"{name}.made").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                (root / name).mkdir()
            yield root / name, is_new
            (root / f"{name}.made").touch()

    return hold


@pytest.fixture(scope="session")
def story(made_once):
    with made_once("text") as (folder, is_new):
        return write_story(folder / "story.txt") if is_new else folder / "story.txt"


@pytest.fixture
def run_of_config(tmp_path):
    """Makes a `Run` of a config, and ends whatever is left of it afterwards."""
    runs = []

    def make(config):
        runs.append(Run(tmp_path / f"try{len(runs)}", config))
        return runs[-1]

    yield make
    for run in runs:
        run.close()


@pytest.fixture
def new_run(run_of_config, story):
    """Makes a `Run` of the small config with these changes."""
    return lambda **changes: run_of_config(small_config(story, **changes))


@pytest.fixture(scope="session")
def undisturbed(made_once, story):
    """The finished run of the small config with these changes, on one worker with no fault. Do not modify it."""
    finished = {}

    def get(**changes):
        key = json.dumps(changes, sort_keys=True)
        if key not in finished:
            with made_once(f"undisturbed-{hashlib.sha256(key.encode()).hexdigest()[:12]}") as (folder, is_new):
                run = Run(folder, small_config(story, **changes))
                finished[key] = run.train() if is_new else run
        return finished[key]

    return get
