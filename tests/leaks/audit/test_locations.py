"""Test that the audit finds a solution in any readable form, and reports unreadable files."""

import base64
import bz2
import gzip
import json
import lzma
import random
import textwrap
import tracemalloc
import zlib

import pytest
import zstandard

from forgestore import audit_target
from forgestore.leaks.audit import file_scanner
from tests.helpers.common import make_task
from tests.helpers.images import compute_digest
from tests.image.layers import make_file, make_hard_link, make_layer
from tests.leaks.audit.support import (
    EDITED_SOURCE,
    FIXED_SOURCE,
    GOLD_TASK,
    LEDGER_PATH,
    ORIGINAL_SOURCE,
    PATCH,
    audit_layers,
    compile_bytecode,
    convert_to_layer,
    make_checkout_layer,
    make_diff,
    make_directory_layer,
    make_zip,
    summarize_audit,
)
from tests.leaks.seal.repository_builder import commit_files, run_git, run_git_raw

SOLUTION_BYTES = EDITED_SOURCE.encode()
SOLUTION_TAR = convert_to_layer({"shop/ledger.py": SOLUTION_BYTES})
RANDOM_BYTES = random.Random(0).randbytes(4000)
FLAT_BASE64 = base64.b64encode(SOLUTION_BYTES)
WRAPPED_BASE64 = base64.encodebytes(SOLUTION_BYTES)


def make_deb(**members):
    headers = {name: b"%-48s%-10d`\n" % (name.encode(), len(members[name])) for name in members}
    body = (headers[name] + data + b"\n" * (len(data) % 2) for name, data in members.items())
    return b"!<arch>\n" + b"".join(body)


def gzip_repeatedly(data, depth):
    return gzip_repeatedly(gzip.compress(data), depth - 1) if depth else data


def set_encryption_flag(archive):
    data = bytearray(archive)
    data[6] |= 1
    data[data.index(b"PK\1\2") + 8] |= 1
    return bytes(data)


LEAKING_FILES = {
    "tar": SOLUTION_TAR,
    "gzip": gzip.compress(SOLUTION_TAR),
    "gzip-members": gzip.compress(RANDOM_BYTES) + gzip.compress(SOLUTION_BYTES),
    "bzip2": bz2.compress(SOLUTION_TAR),
    "xz": lzma.compress(SOLUTION_TAR),
    "lzma": lzma.compress(SOLUTION_TAR, lzma.FORMAT_ALONE),
    "zstd": zstandard.compress(SOLUTION_TAR),
    "zstd-frames": zstandard.compress(RANDOM_BYTES) + zstandard.compress(SOLUTION_BYTES),
    "zlib": zlib.compress(SOLUTION_BYTES),
    "zip": make_zip({"shop/ledger.py": SOLUTION_BYTES}),
    "jar-in-jar": make_zip({"lib/a.jar": make_zip({"a": SOLUTION_BYTES})}),
    "zip-after-a-program": b"\x7fELF" + RANDOM_BYTES + make_zip({"a": SOLUTION_BYTES}),
    "tar-after-a-script": b'#!/bin/sh\ntail -n+4 "$0" | tar xz\nexit\n'
    + gzip.compress(SOLUTION_TAR),
    "tars-joined": convert_to_layer({"a": "a"})
    + convert_to_layer({"b.gz": gzip.compress(SOLUTION_BYTES)}),
    "deb": make_deb(**{"debian-binary": b"2.0\n", "data.tar.xz": lzma.compress(SOLUTION_TAR)}),
    "loose-object": zlib.compress(b"blob %d\0%s" % (len(SOLUTION_BYTES), SOLUTION_BYTES)),
    "deep": gzip_repeatedly(SOLUTION_BYTES, 7),
    "truncated": gzip.compress(SOLUTION_BYTES + RANDOM_BYTES)[:-100],
    "base64": FLAT_BASE64,
    "base64-wrapped": WRAPPED_BASE64,
    "base64-crlf": WRAPPED_BASE64.replace(b"\n", b"\r\n"),
    "base64-gzip": base64.encodebytes(gzip.compress(SOLUTION_TAR)),
    "base64-script": b"#!/bin/sh\necho %s | base64 -d\n" % FLAT_BASE64,
    "base64-json": json.dumps({"data": FLAT_BASE64.decode()}),
    "base64-script-in-json": json.dumps({"run": f"base64 -d <<E\n{WRAPPED_BASE64.decode()}E"}),
    "base64-python": b"".join(
        b'    "%s"\n' % line for line in base64.encodebytes(gzip.compress(SOLUTION_BYTES)).split()
    ),
    "base64-yaml": "data: |\n" + textwrap.indent(WRAPPED_BASE64.decode(), "    "),
    "base64-twice": base64.b64encode(FLAT_BASE64),
    "hex": SOLUTION_BYTES.hex(),
    "hex-wrapped": "\n".join(textwrap.wrap(gzip.compress(SOLUTION_BYTES).hex(), 60)),
    "utf-16": EDITED_SOURCE.encode("utf-16"),
    "utf-16-le": EDITED_SOURCE.encode("utf-16-le"),
    "utf-16-be": EDITED_SOURCE.encode("utf-16-be"),
    "source-map": json.dumps({"version": 3, "sourcesContent": [EDITED_SOURCE]}),
    "binary": b"\x7fELF" + RANDOM_BYTES + SOLUTION_BYTES + RANDOM_BYTES,
    "bytecode": compile_bytecode(FIXED_SOURCE),
    "bytecode-edited": compile_bytecode(EDITED_SOURCE),
    "patch": PATCH,
    "the-bug-as-a-patch": make_diff(FIXED_SOURCE, ORIGINAL_SOURCE),
}
UNREADABLE_FILES = {
    "encrypted-zip": set_encryption_flag(make_zip({"a": SOLUTION_BYTES})),
    "openssl": b"Salted__" + RANDOM_BYTES,
    "7z": b"7z\xbc\xaf\x27\x1c" + RANDOM_BYTES,
    "too-deep": gzip_repeatedly(SOLUTION_BYTES, 9),
    "gzip": gzip.compress(RANDOM_BYTES)[:-100],
    "bzip2": bz2.compress(RANDOM_BYTES)[:-100],
    "xz": lzma.compress(RANDOM_BYTES)[:-100],
    "zstd": zstandard.compress(SOLUTION_BYTES)[:-10],
    "zip": make_zip({"a": SOLUTION_BYTES})[:-30],
    "tar": convert_to_layer({"a": RANDOM_BYTES})[:2000],
    "deb": b"!<arch>\ndebian-binary" + RANDOM_BYTES,
    "pack": b"PACK\0\0\0\2\0\0\0\3" + RANDOM_BYTES,
}


@pytest.mark.parametrize("name", LEAKING_FILES)
def test_audit_finds_solution_in_each_format(tmp_path, name):
    result = audit_layers(tmp_path, {"opt/data": LEAKING_FILES[name]})
    assert (result.verdict, result.findings[0].path) == ("leak", "/opt/data")


@pytest.mark.parametrize("name", UNREADABLE_FILES)
def test_unreadable_file_makes_task_unproven(tmp_path, name):
    result = audit_layers(tmp_path, {"opt/data": UNREADABLE_FILES[name]})
    assert result.verdict == "unproven"
    findings = [(finding.path, finding.kind, finding.strength) for finding in result.findings]
    assert findings == [("/opt/data", "unopened", "unknown")]


def compress_zeros(compressor, mebibytes):
    return (
        b"".join(compressor.compress(bytes(1 << 20)) for _ in range(mebibytes)) + compressor.flush()
    )


def make_pack_of_zeros(mebibytes):
    size_bits = mebibytes << 16
    header = bytes(
        [0xB0, *(0x80 | size_bits >> shift & 0x7F for shift in (0, 7, 14)), size_bits >> 21]
    )
    return (
        b"PACK\0\0\0\2\0\0\0\1" + header + compress_zeros(zlib.compressobj(), mebibytes) + bytes(20)
    )


@pytest.mark.parametrize("format_name", ["zstd", "zip", "pack"])
def test_decompression_bomb_is_aborted_in_bounded_memory(tmp_path, monkeypatch, format_name):
    monkeypatch.setattr(file_scanner, "BASE_EXPANSION_BYTES", 20 << 20)
    bomb = {
        "zstd": lambda: compress_zeros(zstandard.ZstdCompressor().compressobj(), 500),
        "zip": lambda: make_zip(dict.fromkeys("abcdefghij", gzip.compress(bytes(10 << 20)))),
        "pack": lambda: make_pack_of_zeros(150),
    }[format_name]()
    tracemalloc.start()
    try:
        result = audit_layers(tmp_path, {"opt/bomb": bomb})
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert summarize_audit(result) == ("unproven", ["/opt/bomb"])


@pytest.mark.parametrize("storage_format", ["bundle", "thin-bundle", "pack", "tar"])
def test_packed_history_leaks_with_or_without_task(tmp_path, storage_format):
    base_layer = make_checkout_layer(tmp_path, {LEDGER_PATH: ORIGINAL_SOURCE})
    repo = tmp_path / "root/app"
    commit_files(repo, "Fix", {"shop/ledger.py": FIXED_SOURCE})
    if storage_format == "tar":
        run_git(repo, "gc -q")
        data = gzip.compress(make_directory_layer(repo / ".git"))
    elif storage_format == "pack":
        data = run_git_raw(repo, "pack-objects", "--revs", "--stdout", data=b"main\n")
    else:
        data = run_git_raw(
            repo,
            "bundle",
            "create",
            "-q",
            "-",
            "main" if storage_format == "bundle" else "main~..main",
        )
    kinds_with_task = {"future"} if storage_format == "thin-bundle" else {"future", "copy"}
    for task, expected_kinds in (None, {"future"}), (GOLD_TASK, kinds_with_task):
        result = audit_layers(tmp_path, {"opt/data": data}, base_layer=base_layer, task=task)
        leak_kinds = {finding.kind for finding in result.findings if finding.verdict == "leak"}
        assert leak_kinds == expected_kinds
        assert {finding.path for finding in result.findings} == {"/opt/data"}


@pytest.mark.parametrize("after", [FIXED_SOURCE, ORIGINAL_SOURCE.replace("* 100", "+ 100")])
def test_bytecode_of_original_source_does_not_leak(tmp_path, after):
    task = {"solution/gold.patch": make_diff(ORIGINAL_SOURCE, after)}
    result = audit_layers(
        tmp_path, {"app/shop/ledger.pyc": compile_bytecode(ORIGINAL_SOURCE)}, task=task
    )
    assert result.findings == []


def test_bytecode_with_partial_name_matches_does_not_leak(tmp_path):
    source = "".join(
        f"def {name}(a):\n    raise NotImplementedError\n" for name in ("add", "sub", "mul")
    )
    unrelated_source = source.replace("(a)", "ress(a)") + "name = 'calc.py'\n"
    task = {"solution/calc.py": source}
    result = audit_layers(
        tmp_path, {"usr/lib/other.pyc": compile_bytecode(unrelated_source)}, task=task
    )
    assert result.findings == []


def test_binary_is_matched_by_its_strings(tmp_path):
    texts = [f"the ledger has no entry number {index}" for index in range(4)]
    task = {"solution/main.go": "".join(f'\tfmt.Println("{text}")\n' for text in texts)}
    result = audit_layers(tmp_path, {"tmp/ref": RANDOM_BYTES + "".join(texts).encode()}, task=task)
    [finding] = result.findings
    assert (finding.path, finding.kind, finding.strength) == ("/tmp/ref", "strings", "strong")


@pytest.mark.parametrize("value", [PATCH, base64.b64encode(PATCH.encode()).decode()])
def test_environment_variables_are_scanned(tmp_path, value):
    result = audit_layers(tmp_path, Env=[f"FIX={value}"])
    assert summarize_audit(result) == ("leak", ["the environment"])


def test_files_uploaded_by_harbor_are_scanned(tmp_path):
    task = GOLD_TASK | {"environment/notes/fix.patch": PATCH}
    assert summarize_audit(audit_layers(tmp_path, task=task)) == ("clean", [])
    (tmp_path / "task/environment/Dockerfile").unlink()
    result = audit_layers(tmp_path, task=task | {"environment/Dockerfile": None})
    assert summarize_audit(result) == ("leak", ["/app/notes/fix.patch"])


@pytest.mark.parametrize("storage_format", ["plain", "gzip", "base64"])
def test_solution_is_found_across_chunk_boundary(tmp_path, storage_format):
    if storage_format == "base64":
        padding = b"\0" * (file_scanner.CHUNK_BYTES - 4001)
        data = padding + base64.b64encode(b"." * 6000 + SOLUTION_BYTES)
    else:
        padding = bytes(file_scanner.CHUNK_BYTES - SOLUTION_BYTES.index(b"balance -=") - 9)
        data = padding + SOLUTION_BYTES
    data = gzip.compress(data, 1) if storage_format == "gzip" else data
    assert summarize_audit(audit_layers(tmp_path, {"opt/large": data})) == ("leak", ["/opt/large"])


def test_hard_link_leaks_after_its_target_is_deleted(tmp_path):
    linked_layer = make_layer(make_file("tmp/a", SOLUTION_BYTES), make_hard_link("opt/b", "tmp/a"))
    result = audit_layers(tmp_path, linked_layer, make_layer(make_file("tmp/.wh.a")))
    assert [(finding.path, finding.strength) for finding in result.findings] == [
        ("/opt/b", "strong"),
        ("/tmp/a", "note"),
    ]


def test_finding_reports_location_kind_and_strength(tmp_path):
    layers = (
        {"a": FIXED_SOURCE, "gone": FIXED_SOURCE},
        {"b": EDITED_SOURCE, "c": compile_bytecode(FIXED_SOURCE)},
        {".wh.gone": ""},
    )
    findings = [
        (finding.path, finding.layer, finding.kind, finding.strength)
        for finding in audit_layers(tmp_path, *layers).findings
    ]
    assert findings == [
        ("/a", 1, "copy", "certain"),
        ("/b", 2, "lines", "strong"),
        ("/c", 2, "bytecode", "strong"),
        ("/gone", 1, "copy", "note"),
    ]


def test_file_hidden_by_later_layer_does_not_leak(tmp_path):
    layers = {"a": FIXED_SOURCE, "b": UNREADABLE_FILES["7z"]}, {"a": "other", ".wh.b": ""}
    assert summarize_audit(audit_layers(tmp_path, *layers)) == ("clean", ["/a"])


@pytest.mark.parametrize(
    ("path", "data", "verdict"),
    [("/a", SOLUTION_BYTES, "clean"), ("/b", SOLUTION_BYTES, "leak"), ("/a", b"", "leak")],
)
def test_waiver_requires_matching_path_and_digest(tmp_path, path, data, verdict):
    waiver = f'[[metadata.forgestore.waive]]\npath = "{path}"\ndigest = "{compute_digest(data)}"\n'
    result = audit_layers(tmp_path, {"a": SOLUTION_BYTES}, metadata=waiver + 'reason = "known"')
    assert result.verdict == verdict
    expected_reason = "known" if verdict == "clean" else None
    assert [finding.waived for finding in result.findings] == [expected_reason]


def test_directory_and_tar_are_scanned_in_multiple_processes(tmp_path, forced_process_pool):
    files = {"shop/ledger.py": ORIGINAL_SOURCE, "dist/a.whl": LEAKING_FILES["zip"]}
    task = tmp_path / "task"
    (tmp_path / "tree.tar").write_bytes(convert_to_layer(files))
    make_checkout_layer(tmp_path, files)
    make_task(task, GOLD_TASK)
    result = audit_target(tmp_path / "tree.tar", task=task)
    assert summarize_audit(result) == ("leak", ["/dist/a.whl"])
    paths = [f"{tmp_path}/root/app/{name}" for name in (".git", "dist/a.whl")]
    assert summarize_audit(audit_target(tmp_path / "root/app", task=task)) == ("leak", paths)


@pytest.mark.parametrize("vcs_directory", [".hg", ".jj"])
def test_other_vcs_history_is_unproven_unless_tracked(tmp_path, vcs_directory):
    revlog = {
        f"app/{vcs_directory}/store/ledger.py.i": bytes(64) + zlib.compress(FIXED_SOURCE.encode())
    }
    for name in ("alone", "beside", "tracked"):
        (tmp_path / name).mkdir()
    without_git = audit_layers(tmp_path / "alone", revlog)
    with_git = audit_layers(
        tmp_path / "beside",
        revlog,
        base_layer=make_checkout_layer(tmp_path / "beside", {LEDGER_PATH: ORIGINAL_SOURCE}),
    )
    expected_summary = ("unproven", [f"/app/{vcs_directory}"])
    assert summarize_audit(without_git) == summarize_audit(with_git) == expected_summary
    suggests_seal = [result.findings[0].remedy == "seal it" for result in (without_git, with_git)]
    assert suggests_seal == [False, True]
    base_layer = make_checkout_layer(
        tmp_path / "tracked",
        {LEDGER_PATH: ORIGINAL_SOURCE, f"app/{vcs_directory}/requires": "store\n"},
    )
    tracked_result = audit_layers(tmp_path / "tracked", base_layer=base_layer)
    assert summarize_audit(tracked_result) == ("clean", [])
