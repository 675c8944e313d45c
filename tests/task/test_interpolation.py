"""Test that variable interpolation matches compose under Harbor."""

import json

import pytest

from forgestore.task import config, dockerfile, image_slots, loader
from forgestore.task.interpolation import expand_variables, merge_dotenv
from tests.helpers.common import make_tar, make_task
from tests.helpers.container_tools import run_offline
from tests.helpers.harbor import COMPOSE_PATH as COMPOSE_BINARY
from tests.helpers.images import make_image

COMPOSE_PATH = "environment/docker-compose.yaml"
TASK_CONFIG = (
    'version = "1.0"\n[environment.env]\nOWN = "toml"\nREQUESTED = "${ABSENT:-fallback}"\n'
)
DOTENV = """\ufeff# A comment
OWN=loses\r
EMPTY=
export BARE = two words # and a comment\r
SINGLE='$OWN \\n'
DOUBLE="${OWN}\\t\\"\\$OWN\\"
more"
COLON: $BARE#
"""
EXPRESSIONS = [
    *("$OWN", "${REQUESTED}x", "$BARE", "$SINGLE", "$DOUBLE", "$COLON", "$NONE", "$$OWN", "$1 $ }"),
    *("${EMPTY-a}", "${EMPTY:-a}", "${EMPTY+a}", "${EMPTY:+a}", "${NONE+a}", "${EMPTY?}"),
    *("${NONE:-${NOR:-$OWN}.}!", "${OWN:-${NONE:?unused}}", "${OWN:+/$OWN}${NONE:-b}"),
]


def load_image_slots(store):
    with store._open_workspace() as workspace:
        tree = loader.read_tree(workspace.content, store.ls()[0])
        return image_slots.find_image_slots(tree, config.read_config(tree))


@pytest.mark.skipif(not COMPOSE_BINARY.exists(), reason="`make containers` installs compose")
def test_build_arguments_match_compose(store, tmp_path):
    expression_args = {f"A{index}": text for index, text in enumerate(EXPRESSIONS)}
    args = expression_args | {"BARE": None, "NONE": None}
    text = json.dumps({"services": {"main": {"build": {"context": ".", "args": args}}}})
    task = make_task(
        tmp_path / "t", {"task.toml": TASK_CONFIG, COMPOSE_PATH: text, "environment/.env": DOTENV}
    )
    store.add(task)
    env_command = "env", "-i", "OWN=toml", "REQUESTED=fallback"
    output = run_offline(
        *env_command, COMPOSE_BINARY, "-f", task / COMPOSE_PATH, "config", "--format=json"
    )
    expected = json.loads(output.replace("$$", "$"))["services"]["main"]["build"]["args"]
    assert load_image_slots(store)[0].get_build_arguments() == expected


def test_variables_resolve_image_names_and_invalidate_builds_that_use_them(store, tmp_path):
    image = make_image(tmp_path / "db.tar", [make_tar({"a": b"a"})], ["db:1"])
    store.image_add(tmp_path / "db.tar")
    text = "services: {main: {build: {args: [OWN]}}, db: {image: 'db:${TAG}'}}"
    files = {"task.toml": TASK_CONFIG, COMPOSE_PATH: text, "environment/.env": "TAG=1"}
    task = make_task(tmp_path / "t", files)
    store.add(task, image=image)
    for old_value, state in ("fallback", "frozen"), ("toml", "unbuilt"):
        (task / "task.toml").write_text(TASK_CONFIG.replace(old_value, "other"))
        store.add(task)
        assert store.ls()[0].state == state


@pytest.mark.parametrize("text", ["${NONE:?}", "${EMPTY:?}", "${EMPTY:-${NONE?}}", "${EMPTY:-a"])
def test_expressions_invalid_in_compose_are_rejected(text):
    with pytest.raises(ValueError, match=r"required|not closed"):
        expand_variables(text, {"EMPTY": ""})


def test_exponential_expansion_hits_size_limit():
    with pytest.raises(ValueError, match="limit"):
        merge_dotenv("A=a\n" + "A=$A$A\n" * 100, {})


def test_syntax_line_is_removed_only_as_directive():
    syntax = b"# syntax=docker/dockerfile:1\n"
    body = b"FROM a\nCOPY <<A /Dockerfile\n%sA\n"
    assert dockerfile.remove_frontend_directive(body % syntax) == body % syntax
    assert dockerfile.remove_frontend_directive(syntax + body % syntax) == body % syntax


def test_replace_images_handles_every_reference_in_instruction():
    def make_mount_instruction(*images):
        flags = " ".join(f"--mount=from={image},target=/m" for image in images * 5000)
        return f"RUN {flags} true\n".encode()

    result = dockerfile.replace_images(
        b"FROM \\\n a\n" + make_mount_instruction("a", "b"), {}, {"a": "longer"}
    )
    assert result == b"\nFROM  longer\n" + make_mount_instruction("longer", "b")
