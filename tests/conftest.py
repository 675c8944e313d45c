"""Fixtures shared by all tests."""

import fcntl
import hashlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from forgestore import Store
from forgestore.base.concurrency import process_pool, start
from tests.helpers.common import make_task
from tests.helpers.container_tools import DockerCli

# A shell starts background jobs with SIGINT ignored, which subprocesses would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Fail skipped tests in CI, where every required tool and service is installed."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"a test may not skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _isolated_environment(tmp_path_factory, monkeypatch):
    monkeypatch.delenv("FORGESTORE_STORE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.fixture(autouse=True)
def _isolated_docker_environment(monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("docker")
    for name in [name for name in os.environ if name.startswith("DOCKER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{directory}/absent")
    monkeypatch.setenv("DOCKER_CONFIG", str(directory))


@pytest.fixture
def docker(_isolated_docker_environment, monkeypatch):
    """The test Docker engine, emptied and locked for one test at a time."""
    host = os.environ.get("FORGESTORE_TEST_DOCKER_HOST")
    if not host:
        pytest.skip("FORGESTORE_TEST_DOCKER_HOST is not set to a disposable engine")
    monkeypatch.setenv("DOCKER_HOST", host)
    lock_name = f"forgestore-engine-{hashlib.sha256(host.encode()).hexdigest()[:12]}.lock"
    with Path(tempfile.gettempdir(), lock_name).open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        engine = DockerCli()
        engine.remove_all()
        yield engine


@pytest.fixture
def store(tmp_path):
    return Store.init(tmp_path / "store")


@pytest.fixture
def pool(tmp_path):
    """A directory with the tasks alpha, beta and gamma."""
    for name in ("alpha", "beta", "gamma"):
        make_task(tmp_path / "pool" / name)
    return tmp_path / "pool"


@pytest.fixture(autouse=True)
def _ignore_native_threads(monkeypatch):
    """Ignore the idle native thread of pytest-xdist, so that tests fork as a command does.

    The tests of the unpatched `can_fork` run in separate interpreters.
    """
    monkeypatch.setattr(start, "_has_one_kernel_thread", lambda: True)


@pytest.fixture
def forced_process_pool(monkeypatch):
    """Force jobs of any size to run in worker processes."""
    monkeypatch.setattr(process_pool, "MIN_PARALLEL_COST", 1)
    monkeypatch.setattr(process_pool, "_MIN_BATCH_COST", 1)
    monkeypatch.setattr(process_pool, "get_core_count", lambda: 2)
