"""Helpers that create images to freeze tasks onto, and inspect the stored tasks."""

import tomllib

from tests.helpers.common import make_tar
from tests.helpers.images import make_image

COMPOSE_PATH = "environment/docker-compose.yaml"
DOCKERFILE_PATH = "environment/Dockerfile"


def write_image_archive(directory, name, *tags):
    """Write the archive of an image whose content is unique to `name`. Return its path and id."""
    path = directory / f"{name}.tar"
    return path, make_image(path, [make_tar({"name": name.encode()})], tags)


def store_image(store, name, *tags):
    """Add an image to `store`, and return its id."""
    path, image_id = write_image_archive(store.path.parent, name, *tags)
    store.image_add(path)
    return image_id


def format_frozen_name(image_id):
    return "localhost/forgestore:" + image_id.removeprefix("sha256:")


def make_image_config_files(reference):
    """Return package files with a task.toml whose `docker_image` is `reference`."""
    return {"task.toml": f'[environment]\ndocker_image = "{reference}"\n'}


def get_state_and_image(store, ref="main"):
    """Return the state and the image id of the only task."""
    [task] = store.ls(ref)
    return task.state, task.env_id


def read_task_config(store, task_id="t"):
    return tomllib.loads(store.cat(task_id, "task.toml").decode("utf-8-sig"))
