"""Fuzz harnesses for text input: checksums, patches, scripts, Dockerfiles, signers and --where."""

import base64
import difflib
import gzip
import io
import re
import subprocess
from types import SimpleNamespace

from forgestore.base import checksums
from forgestore.base.encoding import to_text
from forgestore.catalog.filter import FilterCondition
from forgestore.errors import ForgestoreError, UsageError
from forgestore.git.signing import allowed_signers
from forgestore.operations.query.overlap import solutions
from forgestore.task import dockerfile
from forgestore.task.solution import patch
from tests.fuzz.harness import FIELD_SEPARATOR, Harness, split_fields, try_parse

OLD_SOURCE = b"def f(x):\n    return x\n\nf(1)\n"
NEW_SOURCE = b"def f(x):\n    return x + 1\n\nf(1)"
SCRIPT = rb"""#!/bin/bash
set -e; cd "$(dirname "$0")" && sudo cp fix.py /app/src/
sed -i 's/old/new &/; 3a added' a.py
python3 -c "open('a.py', 'w').write('x = 1\n')"
echo 'one
two' | tee -a b.txt
patch -R -p1 <<-'END'
%sEND
base64 -d > c.py <<< %s
"""
DOCKERFILE = b"""# syntax=docker/dockerfile:1
# escape=\\
ARG BASE="debian:12" OTHER=${BASE:-x}
FROM --platform=linux/amd64 $BASE AS build
RUN --mount=type=bind,from=tools \\
    cat <<END
FROM nothing
END
FROM build
COPY --from=build /a /b
"""
CONDITIONS = b"a=b", b"a != 'b c'", b"size>=1e3", b"id~[a-c]*?", b"solve_rate<20%", b"a=true"
FIELD_VALUES = None, "b", "10", 7, 1 << 70, 0.5, True, ["b", 1, [2]], {"a": 1}


def generate_checksum_seeds(directory):
    names = ["plain", " with\\and\nmore"]
    for name in names:
        (directory / name).touch()
    return [
        subprocess.check_output(["sha256sum", flag, *names], cwd=directory)
        for flag in ("-t", "--tag")
    ]


def fuzz_checksums(data):
    files, malformed_lines = checksums.parse_checksums(data)
    assert checksums.parse_checksums(checksums.format_checksums(files)) == (files, [])
    return files and not malformed_lines


def _make_diff(old_source, new_source):
    sides = (io.BytesIO(source).readlines() for source in (old_source, new_source))
    lines = difflib.diff_bytes(difflib.unified_diff, *sides, b'"a/\\303\\251.py"', b"b/a.py")
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline\n" for line in lines)


def fuzz_patch(data):
    """Check that any text parses as a patch, and that a valid diff reproduces the new source."""
    text, old_source, new_source = split_fields(data, 3)
    for diff in patch.parse_diffs(text):
        patch.apply_hunks(diff.hunks, old_source)
        patch.apply_hunks(diff.to_reversed().hunks, new_source)
    patch.extract_added_lines(text)
    # By design, line endings are normalized and `--- ` before `+++ ` starts the next file.
    if old_source == new_source or re.search(rb"(?m)\r|^\+\+ ", old_source + b"\n" + new_source):
        return False
    (diff,) = patch.parse_diffs(_make_diff(old_source, new_source))
    assert patch.apply_hunks(diff.hunks, old_source) == new_source
    return True


def generate_solution_seeds(_):
    diff = _make_diff(OLD_SOURCE, NEW_SOURCE)
    yield SCRIPT % (diff, base64.b64encode(gzip.compress(diff, mtime=0)))
    yield b'{"patch": "%s"}' % diff.partition(b"\n")[2].replace(b"\n", b"\\n").rpartition(b"\\ ")[0]


def fuzz_solution(data):
    parsed_files = [
        solutions.parse_solution_file(name, data) for name in (b"solve.sh", b"fix.patch", b"a.json")
    ]
    return solutions.compute_solution_digests(parsed_files, []).full_digests


def fuzz_dockerfile(data):
    """Check that replacing image references preserves the line count."""
    images = dockerfile.find_images(data, {})
    base_images = dockerfile.find_base_images(data, {})
    assert len(dockerfile.find_base_images(data, {"BASE": "x"}, "build")) <= len(base_images)
    rewritten_data = dockerfile.replace_images(data, {}, dict.fromkeys(images, "localhost/other"))
    assert rewritten_data.count(b"\n") == data.count(b"\n")
    assert len(dockerfile.remove_frontend_directive(data)) <= len(data)
    return images


def generate_signers_seeds(_):
    key = base64.b64encode(b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + bytes(range(32)))
    options = b'namespaces="git,!x*",valid-after="20200101",valid-before="203001011200Z"'
    yield b'# Us\n"*@example.invalid,!a?" %s ssh-ed25519 %s note\n' % (options, key)
    yield b"a@example.invalid ssh-ed25519 %s\r\nb cert-authority ssh-rsa AAAA\n" % key


def fuzz_allowed_signers(data):
    path = SimpleNamespace(open=lambda **options: io.TextIOWrapper(io.BytesIO(data), **options))
    signers = try_parse(allowed_signers.load_allowed_signers, path, expected_error=ForgestoreError)
    for entry in signers.entries if signers else ():
        signature = SimpleNamespace(key=entry.key, fingerprint="")
        signers.find_rejection_reason(
            signature, "a@example.invalid", allowed_signers.datetime.now(allowed_signers.UTC)
        )
    return signers


def fuzz_condition(data):
    """Check that `=` and `!=` always produce opposite results."""
    if condition := try_parse(FilterCondition.from_text, to_text(data), expected_error=UsageError):
        for value in FIELD_VALUES:
            try_parse(condition.check_comparable, [value], expected_error=UsageError)
            try_parse(condition.matches_value, value, expected_error=UsageError)
            is_equal, is_unequal = (
                condition._replace(operator=operator).matches_value(value)
                for operator in ("=", "!=")
            )
            assert is_equal != is_unequal
    return condition


HARNESSES = {
    "sums": Harness(fuzz_checksums, generate_checksum_seeds),
    "patch": Harness(
        fuzz_patch,
        lambda _: [
            FIELD_SEPARATOR.join([_make_diff(OLD_SOURCE, NEW_SOURCE), OLD_SOURCE, NEW_SOURCE])
        ],
    ),
    "solution": Harness(fuzz_solution, generate_solution_seeds),
    "dockerfile": Harness(fuzz_dockerfile, lambda _: [DOCKERFILE]),
    "signers": Harness(fuzz_allowed_signers, generate_signers_seeds),
    "where": Harness(fuzz_condition, lambda _: CONDITIONS),
}
