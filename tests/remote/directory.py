"""A local directory as a service for the shared backend tests."""

import itertools
from contextlib import contextmanager
from pathlib import Path


class DirectoryService:
    proxy = None

    def __init__(self, directory):
        self.env = {}
        self._directory = directory
        self._counter = itertools.count()

    def create_url(self):
        return str(self._directory / f"pool-{next(self._counter)}")

    def corrupt_file(self, url, name, data):
        """Overwrite the remote's file `name` with `data`, or delete it if `data` is None."""
        if data is None:
            Path(url, name).unlink()
        else:
            Path(url, name).write_bytes(data)

    def create_checkpoint(self, url):
        return set(Path(url).glob("*/*"))

    def restore_checkpoint(self, url, checkpoint):
        for path in self.create_checkpoint(url) - checkpoint:
            path.unlink()


@contextmanager
def start_service(directory):
    yield DirectoryService(directory)
