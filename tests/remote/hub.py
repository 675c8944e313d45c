"""The real Hub client and a fake Hub server, as a service for the shared backend tests."""

from contextlib import closing, contextmanager
from itertools import count
from unittest import mock

import huggingface_hub
from huggingface_hub.utils._http import default_client_factory

from forgestore.remote.backends.huggingface.files import get_sharded_path
from tests.remote.hub_server import DatasetFile, FakeHubServer
from tests.remote.proxy import FaultProxy

TOKEN = "hf_RightTokenOfTheTests"


class HubService:
    secret = TOKEN

    def __init__(self, server, proxy, directory):
        self.server = server
        self.proxy = proxy
        self._counter = count()
        self.env = {
            "HF_ENDPOINT": proxy.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(directory),
            "HF_TOKEN_PATH": str(directory / "token"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
        }
        self.invalid_env = self.env | {"HF_TOKEN": "hf_WrongTokenOfTheTests"}

    def create_url(self):
        return f"hf://datasets/team/pool{next(self._counter)}"

    def get_dataset(self, url):
        return self.server.datasets[url.removeprefix("hf://datasets/")]

    def commit_file(self, url, path, data, is_lfs=False):
        """Commit a file as another user would, or delete it if `data` is None."""
        file = None if data is None else DatasetFile.from_bytes(data, is_lfs)
        with self.server.lock:
            if file and is_lfs:
                self.server.objects[file.oid] = data
            self.get_dataset(url).commit_changes({path: file})

    def corrupt_file(self, url, name, data):
        self.commit_file(url, get_sharded_path(name), data, is_lfs=not name.startswith("heads/"))

    def create_checkpoint(self, url):
        return dict(self.get_dataset(url).commits)

    def restore_checkpoint(self, url, checkpoint):
        self.get_dataset(url).commits = dict(checkpoint)


def _assert_loopback_host(request):
    assert request.url.host == "127.0.0.1", f"a test would have reached {request.url.host}"


def _create_loopback_client():
    client = default_client_factory()
    client.event_hooks["request"].append(_assert_loopback_host)
    return client


@contextmanager
def start_service(directory):
    huggingface_hub.set_client_factory(_create_loopback_client)
    with closing(FakeHubServer(TOKEN)) as server, closing(FaultProxy(server.port)) as proxy:
        server.url = server.storage_url = proxy.url
        # The client reads these from the environment only once, at import.
        with mock.patch.multiple(
            "huggingface_hub.constants",
            ENDPOINT=proxy.url,
            HF_TOKEN_PATH=str(directory / "token"),
            HF_STORED_TOKENS_PATH=str(directory / "stored_tokens"),
            HF_HUB_DISABLE_XET=True,
            HF_HUB_OFFLINE=False,
        ):
            yield HubService(server, proxy, directory)
