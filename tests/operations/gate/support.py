"""Helpers that create small tasks on an image with a shell."""

from tests.helpers.common import make_task
from tests.helpers.container_tools import make_shell_layer
from tests.helpers.images import make_image
from tests.image.layers import make_directory, make_file, make_layer

SHELL_IMAGE = "localhost/shell:1"
SOLVE_COMMAND = "touch /tmp/done"
SOLVED_CONDITION = "test -e /tmp/done"
REWARD_PATH = "/logs/verifier/reward"


def make_test_script(condition):
    return f"if {condition}; then echo 1; else echo 0; fi > {REWARD_PATH}.txt"


def add_image(store, name=SHELL_IMAGE, *members, **settings):
    passwd = b"root:x:0:0::/root:/bin/sh\ndev:x:1000:1000::/home/dev:/bin/sh\n"
    default_members = (
        make_file("etc/passwd", passwd, mode=0o644),
        make_directory("app", 0o777),
        make_directory("srv", 0o777),
    )
    path = store.path.parent / "image.tar"
    make_image(
        path,
        [make_shell_layer(), make_layer(*default_members, *members)],
        [name],
        WorkingDir="/app",
        **settings,
    )
    store.image_add([path])


def write_task(directory, solve=SOLVE_COMMAND, test=None, toml="", files=None, image=SHELL_IMAGE):
    """Write a task package. `toml` has dotted keys, such as `agent.user = "dev"`."""
    default_files = {
        "task.toml": f'version = "1.0"\nenvironment.docker_image = "{image}"\n{toml}\n',
        "solution/solve.sh": solve and f"#!/bin/bash\n{solve}\n",
        "tests/test.sh": f"#!/bin/bash\n{test or make_test_script(SOLVED_CONDITION)}\n",
    }
    return make_task(directory, default_files | (files or {}))


def get_verdicts(gate_report):
    return {result.task_id: result.verdict for result in gate_report.results}
