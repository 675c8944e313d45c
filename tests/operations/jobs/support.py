"""A pool of tasks to build, and helpers that inspect the built images."""

import io
import re
import tarfile
import time
from functools import cache

from forgestore import Store
from tests.helpers.common import make_tar, make_task, run_cli, run_cli_json
from tests.helpers.container_tools import make_shell_layer
from tests.helpers.images import make_image
from tests.leaks.seal.images.support import read_images

COMPOSE_PATH = "environment/docker-compose.yaml"
SOLUTION_CODE = (
    "def settle(ledger):\n"
    "    balance = sum(entry.amount for entry in ledger)\n"
    "    rounded = round(balance, ledger.precision)\n"
    "    return Settlement(rounded, ledger.currency)\n"
)
UNIQUE_STEP = "RUN cat /proc/sys/kernel/random/uuid >/unique\n"


@cache
def make_base_layers(marker):
    return [make_shell_layer(), make_tar({"mark": marker.encode()})]


class BuildHarness:
    """A store that has the image base:1, and a directory of task packages."""

    def __init__(self, directory):
        self.directory = directory
        self.pool = directory / "pool"
        self.store_path = directory / "store"
        self.store = Store.init(self.store_path)
        self.base_image = self.add_image("base:1", "stored")

    def add_image(self, tag, marker):
        image_id = make_image(self.directory / "image.tar", make_base_layers(marker), [tag])
        self.store.image_add([self.directory / "image.tar"])
        return image_id

    def write_task(self, name, steps="", files=None):
        dockerfile = {"environment/Dockerfile": f"FROM base:1\n{steps}\n"}
        return make_task(self.pool / name, dockerfile | (files or {}))

    def add_pool(self, **options):
        return self.store.add([self.pool], **options)

    def run_command(self, *arguments, **options):
        return run_cli("--store", self.store_path, *arguments, **options)

    def run_json_command(self, *arguments, **options):
        return run_cli_json("--store", self.store_path, *arguments, **options)

    def run_build(self, *arguments, **options):
        return self.run_json_command("build", "--network", "none", *arguments, **options)

    def get_tasks(self):
        return {task.task_id: task for task in self.store.ls()}

    def get_frozen_ids(self):
        return {task_id for task_id, task in self.get_tasks().items() if task.state == "frozen"}

    def get_image_ids(self, task_id):
        return {binding.slot: binding.image for binding in self.get_tasks()[task_id].images}

    def read_members(self, task_id, slot="environment"):
        """Return the tar header and data of each file in a task's image, above the shell layer."""
        path = self.directory / "saved.tar"
        members = {}
        self.store.image_save(self.get_image_ids(task_id)[slot], path)
        for layer in read_images(path)[0].layers[1:]:
            with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
                members |= {
                    member.name: (member, archive.extractfile(member).read())
                    for member in archive
                    if member.isreg()
                }
        return {
            name: entry
            for name, entry in members.items()
            if not re.match(r"(etc|proc|sys|dev)/", name)
        }

    def read_files(self, task_id, slot="environment"):
        return {
            name: data.decode().strip()
            for name, (_, data) in self.read_members(task_id, slot).items()
        }


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.1)
