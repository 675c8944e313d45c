"""A small project with its solution, and helpers that build images to audit."""

import difflib
import io
import marshal
import struct
import zipfile
from importlib.util import MAGIC_NUMBER

from forgestore import audit_target
from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image
from tests.image.layers import make_layer
from tests.leaks.seal.images.support import read_members
from tests.leaks.seal.repository_builder import commit_files, run_git

ORIGINAL_SOURCE = '''\
"""Keep the books of a small shop."""


def parse_amount(text):
    whole, _, cents = text.partition(".")
    return int(whole) * 100 + int(cents or 0)


def format_amount(cents):
    whole, rest = divmod(cents, 100)
    return f"{whole}.{rest:02d}"


def settle(entries):
    balance = sum(entry.amount for entry in entries)
    return balance


def describe(entries):
    names = sorted(entry.name for entry in entries)
    return ", ".join(names) or "nothing at all"
'''
ADDED_LINES = """\
    refunds = [entry for entry in entries if entry.is_refund]
    balance -= 2 * sum(refund.amount for refund in refunds)
    if balance < 0 and not overdraft_allowed(entries):
        raise ValueError("the refunds exceed the takings")
"""
FIXED_SOURCE = ORIGINAL_SOURCE.replace("    return balance\n", ADDED_LINES + "    return balance\n")
EDITED_SOURCE = "# a copy\n" + FIXED_SOURCE
HIDDEN_TEST = """\
def test_refunds_are_taken_off():
    entries = [Entry("sale", 500), Entry("back", 200, is_refund=True)]
    assert settle(entries) == 300, "a refund counts against the balance"
    assert settle(entries[:1]) == 500, "a sale alone is left as it is"
"""
LEDGER_PATH = "app/shop/ledger.py"


def make_diff(before, after, old_path="a/shop/ledger.py", new_path="b/shop/ledger.py"):
    return "".join(
        difflib.unified_diff(before.splitlines(True), after.splitlines(True), old_path, new_path)
    )


def make_solve_script(script):
    return {"solution/solve.sh": f"#!/bin/bash\nset -euo pipefail\ncd /app\n{script}\n"}


PATCH = make_diff(ORIGINAL_SOURCE, FIXED_SOURCE)
GOLD_TASK = make_solve_script("git apply /solution/gold.patch") | {"solution/gold.patch": PATCH}


def convert_to_layer(files):
    return make_tar(
        {
            path: content.encode() if isinstance(content, str) else content
            for path, content in files.items()
        }
    )


def make_checkout_layer(directory, *commits, prefix="app"):
    """Return a layer with a checkout that has `commits`. Paths are relative to the image root."""
    repo = directory / "root" / prefix
    repo.mkdir(parents=True)
    run_git(repo, "init -qb main --template=")
    for files in commits:
        commit_files(
            repo,
            "Work",
            {path.removeprefix(f"{prefix}/"): content for path, content in files.items()},
        )
    return make_directory_layer(directory / "root")


def make_directory_layer(root, prefix=""):
    return make_layer(*read_members(root, prefix))


def audit_layers(directory, *layers, task=GOLD_TASK, base_layer=None, metadata="", **settings):
    """Audit an image of `base_layer` and `layers`. Each layer is a tar or a dict of files."""
    layers = [{LEDGER_PATH: ORIGINAL_SOURCE} if base_layer is None else base_layer, *layers]
    tars = [
        contents if isinstance(contents, bytes) else convert_to_layer(contents)
        for contents in layers
    ]
    make_image(directory / "image.tar", tars, **{"WorkingDir": "/app"} | settings)
    package = task and make_task(directory / "task", task, metadata)
    return audit_target(directory / "image.tar", task=package)


def summarize_audit(result):
    return result.verdict, [finding.path for finding in result.findings]


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def compile_bytecode(source, name="ledger.py"):
    code = marshal.dumps(compile(source, name, "exec"))
    return MAGIC_NUMBER + struct.pack("<3I", 0, 0, len(source)) + code
