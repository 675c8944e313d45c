"""Tests of Dockerfiles whose FROM refers to a stored image."""

import pytest

from tests.helpers.common import make_task, snapshot_directory
from tests.operations.ingest.support import COMPOSE_PATH, DOCKERFILE_PATH, get_state_and_image
from tests.task.support import checkout_tasks

DOCKERFILES_BASED_ON_APP = {
    "plain": "FROM app:1\n",
    "long name": "from docker.io/library/app:1 as final",
    "id": "FROM {app}\n",
    "platform": "FROM --platform=$BUILDPLATFORM app:1\n",
    "windows": "\ufeff# FROM db:1\r\nFROM \\\r\n  # why\r\n  app:1\r\n",
    "argument": 'ARG NAME="app" TAG=1\nARG BASE=$NAME:${{TAG}}\nFROM $BASE\n',
    "default": "ARG BASE\nFROM ${{BASE:-app:1}}\n",
    "late argument": "ARG B=app:1\nFROM other\nARG B=db:1\nFROM $B\n",
    "stages": "FROM app:1 AS One\nFROM other AS two\nFROM one\n",
    "stage named like an image": "FROM app:1 AS db\nFROM db\n",
    "heredocs": "FROM app:1\nCOPY <<A <<-'B' /x/\nFROM db:1\nA\nFROM db:1\n\tB\n",
    "after a heredoc": "FROM other\nRUN <<EOF\ntrue\nEOF\nFROM app:1\n",
    "heredoc that ends in a backslash": "FROM other\nCOPY <<EOF /x\nC:\\\nEOF\nFROM app:1\n",
    "quoted heredoc": "FROM other\nRUN sh -c 'cat <<EOF'\nFROM app:1\n",
    "here-string": "FROM other\nRUN cat <<<word\nFROM app:1\n",
    "continued line": "FROM app:1\nRUN echo \\\nFROM db:1\n",
    "heredoc after a space": "FROM app:1\nRUN cat << 'SQL' >/q\nFROM db:1\nSQL\n",
    "heredoc with any name": "FROM app:1\nCOPY <<1.sql /\nFROM db:1\n1.sql\n",
    "heredoc with its name indented": "FROM app:1\nCOPY <<A /x\n  A\nFROM db:1\nA\n",
    "shift": "FROM other\nRUN echo $((1 << 3))\nFROM app:1\n",
    "no heredoc in CMD": "FROM other\nCMD cat <<A\nFROM app:1\nCOPY <<A /x\nA\n",
    "escaped backslash": "FROM other\nWORKDIR /a\\\\\nFROM app:1\n",
    "late escape directive": "FROM app:1\n# escape=`\nRUN echo \\\nFROM db:1\n",
    "argument declared again": "ARG B=app:1\nARG B\nFROM $B\n",
    "argument with a space": 'ARG B=app:1 NOTE="or B=db:1"\nFROM $B\n',
    "nested default": "ARG A\nARG B=app\nFROM ${{A:+$A/}}${{A:-${{B}}:1}}\n",
    "set and empty": "ARG A=\nFROM app:1${{A-x}}\n",
    "trimmed": "ARG V=1.2.3 N=x/y/app\nFROM ${{N##*/}}:${{V%%.*}}\n",
    "replaced": "ARG N=a-p-p\nFROM ${{N//-/}}:1\n",
    "architecture": "FROM app:1 AS on-amd64\nFROM on-$TARGETARCH\n",
    "escape directive": "# escape=`\nFROM other\nWORKDIR C:\\\nFROM app:1\n",
}

COMPOSE_BUILDS = {
    "mapping": ("{args: {BASE: 'db:1'}}", "db"),
    "list": ("{args: ['BASE=db:1']}", "db"),
    "nested default": ("{args: {BASE: '${A:-${B:-db}:1}'}}", "db"),
    "context by a variable": ("'${WHERE:-inner}'", "db"),
    "mapping without a value": ("{args: {BASE: null}}", "app"),
    "list without a value": ("{args: [BASE]}", "app"),
    "context": ("./inner", "db"),
    "harbor's context": ("{context: '${CONTEXT_DIR}'}", "app"),
    "below harbor's context": ("{context: '${CONTEXT_DIR}/inner'}", "db"),
    "dockerfile": ("{context: .., dockerfile: environment/inner/Dockerfile}", "db"),
    "target": ("{dockerfile: staged, target: one}", "db"),
}


@pytest.mark.parametrize("name", DOCKERFILES_BASED_ON_APP)
def test_task_records_base_image_and_is_stored_unchanged(
    store, tmp_path, app_image, db_image, name
):
    task = make_task(
        tmp_path / "t", {DOCKERFILE_PATH: DOCKERFILES_BASED_ON_APP[name].format(app=app_image)}
    )
    store.add(task)
    assert get_state_and_image(store) == ("unbuilt", app_image)
    assert store.ls()[0].image_ids == [app_image]
    assert snapshot_directory(checkout_tasks(store) / "t") == snapshot_directory(task)


def test_base_of_earlier_stage_is_recorded_but_is_not_the_environment(store, tmp_path, db_image):
    store.add(make_task(tmp_path / "t", {DOCKERFILE_PATH: "FROM db:1 AS tools\nFROM other\n"}))
    assert get_state_and_image(store) == ("unbuilt", None)
    assert store.ls()[0].bases == {"db:1": db_image}


@pytest.mark.parametrize("name", COMPOSE_BUILDS)
def test_compose_build_determines_base_image(store, tmp_path, app_image, db_image, name):
    build, expected_base = COMPOSE_BUILDS[name]
    files = {
        DOCKERFILE_PATH: "ARG BASE=app:1\nFROM $BASE\n",
        "environment/inner/Dockerfile": "FROM db:1\n",
        "environment/staged": "FROM db:1 AS one\nFROM app:1\n",
        COMPOSE_PATH: f"services:\n  main:\n    build: {build}\n",
    }
    store.add(make_task(tmp_path / "t", files))
    expected_image = {"app": app_image, "db": db_image}[expected_base]
    assert get_state_and_image(store) == ("unbuilt", expected_image)
