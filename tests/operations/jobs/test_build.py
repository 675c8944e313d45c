"""Tests of the images that a build produces, and of its inputs."""

import os
import tomllib

import pytest

from tests.helpers.common import run_cli
from tests.operations.ingest.test_multiple_images import get_harbor_images
from tests.operations.jobs.support import COMPOSE_PATH, UNIQUE_STEP, BuildHarness, make_base_layers
from tests.task.test_harbor import HARBOR_PYTHON

SEPARATE_VERIFIER_TOML = 'version = "1.0"\n[verifier]\nenvironment_mode = "separate"\n'
COMPOSE_FILE = """\
services:
  main:
    image: app:dev
    build:
      context: app
      dockerfile: ../Many
      target: wanted
      args: {WORD: "${WORD:-plain}", BASE: "${BASE:-base:1}"}
  worker:
    build: {context: ./worker, args: [WORD=listed, SECRET]}
  db:
    image: db:1
"""
MULTI_STAGE_DOCKERFILE = """\
ARG BASE
FROM $BASE AS wanted
ARG WORD
COPY . /app
RUN echo $WORD >/word
FROM absent:1
"""


def test_build_creates_and_pins_every_image_of_a_task(harness, docker):
    docker.load_image(make_base_layers("database"), ["db:1", "base:1"])
    files = {
        "task.toml": SEPARATE_VERIFIER_TOML,
        COMPOSE_PATH: COMPOSE_FILE,
        "environment/Dockerfile": None,
        "environment/Many": MULTI_STAGE_DOCKERFILE,
        "environment/app/code": "code",
        "environment/worker/Dockerfile": "FROM base:1\nARG WORD\nARG SECRET\n"
        "RUN echo $WORD$SECRET >/word",
        "tests/Dockerfile": "FROM base:1\nCOPY test.sh /tests/\n",
    }
    harness.write_task("all", files=files)
    harness.add_pool()
    assert harness.get_tasks()["all"].env_id == harness.base_image
    initial_tags = docker.list_tags()

    result = harness.run_build(env=os.environ | {"WORD": "host", "SECRET": "host", "BASE": "db:1"})

    assert (result["frozen"], result["revision"]) == (1, harness.store.log()[0].revision)
    assert harness.read_files("all") == {"mark": "stored", "app/code": "code", "word": "plain"}
    assert harness.read_files("all", "environment/worker") == {"mark": "stored", "word": "listed"}
    assert harness.read_files("all", "environment/db") == {"mark": "database"}
    assert harness.read_files("all", "verifier").keys() == {"mark", "tests/test.sh"}
    assert docker.list_tags() == initial_tags
    assert docker.list_image_ids() == set(initial_tags.values())
    images = harness.run_json_command("image", "ls")
    assert [image["id"] for image in images if "base:1" in image["tags"]] == [harness.base_image]
    compose = harness.run_command("cat", "all", COMPOSE_PATH).stdout
    assert "build" not in compose and compose.count("pull_policy: never") == 3
    for slot, image in harness.get_image_ids("all").items():
        text = (
            harness.run_command("cat", "all", "task.toml").stdout if slot == "verifier" else compose
        )
        assert f"localhost/forgestore:{image[7:]}" in text
    assert harness.add_pool().unchanged == 1
    assert harness.store.verify().ok


@pytest.mark.skipif(not HARBOR_PYTHON.exists(), reason="Harbor is not installed")
def test_built_verifier_keeps_its_settings_under_harbor(harness, tmp_path):
    environment_table = "\n[environment]\ncpus = 3\nenv = {A = 'b'}\n"
    step = "[[steps]]\nname = 'one'\nverifier.environment_mode = 'separate'\n"
    step_files = {"instruction.md": None, "steps/one/instruction.md": "Go.\n"}
    for name, text, directory in [
        ("root", SEPARATE_VERIFIER_TOML + environment_table, "tests"),
        ("dotted", "verifier.environment_mode = 'separate'" + environment_table, "tests"),
        ("table", environment_table + "[verifier.environment]\ncpus = 2\n", "tests"),
        ("step", environment_table + step, "steps/one/tests"),
        ("unnamable", environment_table + step, "tests"),
    ]:
        files = {"task.toml": text, f"{directory}/Dockerfile": "FROM base:1\nENV VERIFIER=1\n"}
        harness.write_task(name, files=files | (step_files if step in text else {}))
    harness.add_pool()

    result = harness.run_build(status=1)

    assert "would make all verifiers separate" in str(result["failed"])
    assert harness.get_frozen_ids() == {"root", "dotted", "table", "step"}
    harness.store.checkout("main", tmp_path / "out")
    harbor_images = get_harbor_images(tmp_path / "out/tasks")
    for name in harness.get_frozen_ids():
        assert harbor_images[name] == [
            f"localhost/forgestore:{image_id[7:]}"
            for image_id in harness.get_image_ids(name).values()
        ]
        settings = tomllib.loads(harness.store.cat(name, "task.toml").decode())
        table = settings.get("steps", [settings])[0]["verifier"]["environment"]
        other_settings = {"cpus": 2} if name == "table" else {"cpus": 3, "env": {"A": "b"}}
        assert table == {"docker_image": harbor_images[name][1]} | other_settings
    assert harness.add_pool().revision == result["revision"]
    assert harness.store.add([tmp_path / "out/tasks"]).revision == result["revision"]


def test_build_uses_recorded_base_after_its_tag_moves(harness, docker, builder):
    docker.load_image(make_base_layers("stored"), ["base:1"])
    docker.load_image(make_base_layers("engine"), ["base:1"])  # this untags the first image
    initial_state = docker.list_tags(), docker.list_image_ids()
    harness.write_task("one", "RUN cp /mark /seen")
    harness.write_task("bare")
    harness.add_pool()
    harness.add_image("base:1", "later")

    harness.run_build()

    assert harness.read_files("one") == {"mark": "stored", "seen": "stored"}
    assert harness.read_files("bare") == {"mark": "stored"}
    assert (docker.list_tags(), docker.list_image_ids()) == initial_state


def test_build_supports_every_dockerfile_syntax(harness, docker, builder):
    harness.add_image("tool:1", "tool")
    dockerfiles = {
        "argument": 'ARG TAG="1"\nARG NAME=base\nFROM ${NAME}:$TAG\nRUN cp /mark /seen\n',
        "platform": "from --platform=linux/amd64 docker.io/library/base:1 as x\nRUN cp /mark /seen",
        "windows": "\ufeffFROM \\\r\n #\r\n base:1 \\\r\n AS x\r\nRUN cp /mark \\\r\n /seen\r\n",
        "id": f"FROM {harness.base_image}\nRUN cp /mark /seen\n",
        "stages": "FROM base:1 AS a\nRUN cp /mark /seen\nFROM a AS b\n"
        "FROM tool:1\nCOPY --from=b /seen /seen\n",
        "copied": "FROM tool:1\nCOPY --chown=0 \\\n --from=base:1 /mark /seen\n",
        "syntax": "# syntax=docker/dockerfile:1\nFROM base:1\nRUN cp /mark /seen\n",
    }
    if builder == "buildkit":
        dockerfiles["mount"] = "FROM tool:1\nRUN --mount=from=base:1,target=/m cp /m/mark /seen\n"
    for name, text in dockerfiles.items():
        harness.write_task(name, files={"environment/Dockerfile": text})
    harness.add_pool()

    harness.run_build()

    markers = {task_id: harness.read_files(task_id)["seen"] for task_id in dockerfiles}
    assert markers == dict.fromkeys(dockerfiles, "stored")
    assert ("Step 1/" in harness.store.logs("id")["build"]) == (builder == "legacy")
    assert docker.list_image_ids() == set()


def test_build_excludes_host_variables_and_ignored_files(harness, builder):
    files = {"environment/.dockerignore": "hidden\nDockerfile\n.dockerignore\n"}
    files |= {"environment/hidden": "no", "environment/sub/shown": "http://me:p@ss@proxy/a"}
    cache_buster = os.urandom(8).hex()  # BuildKit prints nothing for a cached step
    harness.write_task(
        "one", f"ARG SECRET\nCOPY . /app\nRUN env >/env; cat /app/sub/shown # {cache_buster}", files
    )
    harness.add_pool()
    (harness.directory / "config.json").write_text(
        '{"proxies": {"default": {"httpProxy": "hush"}}}'
    )
    variables = dict.fromkeys(["SECRET", "NO_PROXY"], "hush") | {
        "DOCKER_CONFIG": str(harness.directory)
    }

    harness.run_build(env=os.environ | variables, umask=0o077)

    members = harness.read_members("one")
    assert members.keys() == {"mark", "env", "app/sub/shown"}
    assert "http://***@proxy/a" in harness.store.logs("one")["build"]
    assert b"hush" not in members["env"][1]
    assert members["app/sub/shown"][0].mode & 0o777 == 0o644


def test_identical_inputs_are_built_once(harness):
    def make_compose_files(name):
        services = f"  main: {{image: {name}, build: .}}\n  side: {{build: ../side}}\n"
        return {
            COMPOSE_PATH: f"services:\n{services}",
            "side/Dockerfile": f"FROM base:1\n{UNIQUE_STEP}",
        }

    for name, steps in {"a": UNIQUE_STEP, "b": UNIQUE_STEP, "c": f"ENV C=1\n{UNIQUE_STEP}"}.items():
        harness.write_task(name, steps, make_compose_files(name))
    harness.add_pool()

    assert harness.run_build("--rebuild")["frozen"] == 3  # --rebuild bypasses Docker's cache

    a_images, b_images, c_images = map(harness.get_image_ids, "abc")
    assert a_images == b_images and a_images["environment"] != c_images["environment"]
    assert a_images["environment/side"] == c_images["environment/side"]


def test_task_remains_frozen_until_its_inputs_change(harness, tmp_path):
    directory = harness.write_task(
        "one", UNIQUE_STEP, {COMPOSE_PATH: "services:\n  main: {image: mine, build: .}\n"}
    )
    harness.add_pool(campaign="spring", pipeline="p1", labels={"split": "train"})
    revision = harness.run_build()["revision"]
    first_task = harness.get_tasks()["one"]
    assert (first_task.campaign, first_task.pipeline, first_task.labels) == (
        "spring",
        "p1",
        {"split": "train"},
    )

    second_result = harness.run_build()
    assert (second_result["revision"], second_result["frozen"], second_result["unchanged"]) == (
        revision,
        0,
        1,
    )
    assert harness.add_pool().revision == revision
    harness.store.checkout("main", tmp_path / "out")
    assert harness.store.add([tmp_path / "out/tasks"]).revision == revision

    assert harness.run_build("--rebuild")["frozen"] == 1
    second_image = harness.get_tasks()["one"].env_id
    assert second_image != first_task.env_id
    assert harness.add_pool().unchanged == 1

    (directory / "instruction.md").write_text("Anew.\n")
    harness.add_pool()
    assert harness.get_tasks()["one"].env_id == second_image
    (directory / "environment/Dockerfile").write_text("FROM base:1\nENV CHANGED=1\n")
    harness.add_pool()
    assert harness.get_frozen_ids() == set()
    assert harness.get_tasks()["one"].env_id == harness.base_image


def test_checkout_is_rebuildable_only_in_store_that_records_its_build_block(harness, tmp_path):
    compose = {COMPOSE_PATH: "services:\n  main: {build: {context: ., args: {WORD: kept}}}\n"}
    harness.write_task("one", f"ARG WORD\n{UNIQUE_STEP}RUN echo $WORD >/word", compose)
    harness.add_pool()
    harness.store.build(network="none")
    first_images = harness.get_image_ids("one")
    harness.store.checkout("main", tmp_path / "out")
    harness.store.build(network="none", rebuild=True)

    harness.store.add([tmp_path / "out/tasks"])
    assert harness.get_image_ids("one") == first_images
    assert harness.store.build(network="none", rebuild=True).frozen == 1
    assert (harness.read_files("one")["word"], harness.add_pool().unchanged) == ("kept", 1)

    (tmp_path / "other").mkdir()
    other_harness = BuildHarness(tmp_path / "other")
    harness.store.image_save(first_images["environment"], tmp_path / "first.tar")
    other_harness.store.image_add([tmp_path / "first.tar"])
    other_harness.store.add([tmp_path / "out/tasks"])
    assert other_harness.get_frozen_ids() == {"one"}
    rebuild_result = other_harness.store.build(network="none", rebuild=True)
    assert "another store" in rebuild_result.failed[0].reason
    (tmp_path / "out/tasks/one/environment/Dockerfile").write_text("FROM base:1\n")
    other_harness.store.add([tmp_path / "out/tasks"], update_sums=True)
    assert "another store" in other_harness.store.build(network="none").failed[0].reason


def test_build_logs_survive_gc_and_push(harness, tmp_path):
    harness.write_task("good", "RUN echo said-$((6 * 7))")
    harness.write_task("bad", "RUN echo said-$((6 * 8)); false")
    harness.add_pool()
    harness.run_build("--rebuild", status=1)
    harness.store.gc()
    assert harness.store.verify().ok
    harness.store.push(tmp_path / "remote")

    run_cli("--store", tmp_path / "copy", "clone", tmp_path / "remote")
    for name, expected_text in {"good": "said-42", "bad": "said-48"}.items():
        assert expected_text in harness.store.logs(name)["build"]
        assert expected_text in run_cli("--store", tmp_path / "copy", "logs", name).stdout
