"""Tests of allowed_signers parsing, with ssh-keygen as the oracle."""

from datetime import UTC, datetime

import pytest

from forgestore import ForgestoreError
from forgestore.git.signing import allowed_signers
from forgestore.git.signing.key import SigningKey
from tests.git.signing.support import SshKeyPair, run_ssh_keygen

EMAIL = "a@example.org"
SIGNING_TIME = datetime(2024, 6, 1, 12, tzinfo=UTC)
EXPECTED_BY_LINE = {
    "a@example.org KEY": True,
    '  a@example.org\tKEY a comment, with a " and ssh-rsa AAAA': True,
    '"b c,a@example.org" KEY': True,
    "b@example.org,?@*.org KEY": True,
    "A@example.org KEY": False,
    "[a]@example.org KEY": False,
    "*@example.org,!a@* KEY": False,
    "!b@example.org KEY": False,
    "# a@example.org KEY": False,
    "b@example.org KEY\na@example.org KEY": True,
    "* cert-authority KEY": False,
    '* Cert-Authority,namespaces="git" KEY': False,
    '* namespaces="file,g*" KEY': True,
    '* NAMESPACES="a \\" b,git" KEY': True,
    '* namespaces="file" KEY': False,
    '* namespaces="*,!git" KEY': False,
    '* namespaces="" KEY': False,
    '* valid-after="20240101",valid-before="20250101" KEY': True,
    '* valid-after="202406011200Z" KEY': True,
    '* valid-after="20240601120001Z" KEY': False,
    '* valid-before="20240601120000Z" KEY': True,
    '* valid-before="20240601Z" KEY': False,
    '* valid-before="20200101" KEY\n* valid-after="20240101" KEY': True,
    'b@example.org KEY\na@example.org valid-before="20200101" KEY': False,
}


@pytest.mark.parametrize(("line", "expected"), EXPECTED_BY_LINE.items())
def test_signer_line_matches_ssh_keygen_verdict(
    trusted_key, untrusted_key, tmp_path, line, expected
):
    file = tmp_path / "signers"
    signature = SigningKey(trusted_key.path).sign_payload(b"")
    file.write_text(untrusted_key.signers_line + line.replace("KEY", trusted_key.public_key) + "\n")
    (tmp_path / "signature").write_bytes(signature.to_armored())
    verify_arguments = [
        "-Y",
        "verify",
        "-n",
        "git",
        "-I",
        EMAIL,
        f"-Overify-time={SIGNING_TIME:%Y%m%d%H%M%S}Z",
    ]
    process = run_ssh_keygen(*verify_arguments, "-f", file, "-s", tmp_path / "signature", input=b"")
    keygen_accepts = process.returncode == 0
    signers = allowed_signers.load_allowed_signers(file)
    rejection_reason = signers.find_rejection_reason(signature, EMAIL, SIGNING_TIME)
    assert (rejection_reason is None) == keygen_accepts == expected


def test_signers_file_accepts_bom_crlf_and_other_key_types(trusted_key, signers_file, tmp_path):
    ecdsa_key = SshKeyPair(tmp_path / "other", "-t", "ecdsa")
    expected_entries = allowed_signers.load_allowed_signers(signers_file).entries
    text = f"\ufeff{trusted_key.signers_line}\n{ecdsa_key.signers_line}".replace("\n", "\r\n")
    signers_file.write_bytes(text.encode() + b"# caf\xe9")
    assert allowed_signers.load_allowed_signers(signers_file).entries == expected_entries


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("", "no Ed25519 key"),
        ("* cert-authority KEY", "no Ed25519 key"),
        ("\nKEY me@host", "line 2: does not have principals"),
        ("* ssh-ed25519 AAAAC3Nza", "truncated"),
        ("* namespaces=git KEY", "unquoted: namespaces"),
        ('* valid-until="20200101" KEY', "valid-until"),
        ('* namespaces="git",namespaces="file" KEY', "repeated"),
        ('* valid-before="2020-01-01" KEY', "YYYYMMDD"),
        ('* valid-before="20201301" KEY', "out of range"),
        ('* valid-after="20210101",valid-before="20200101" KEY', "not later"),
        ("*\0 \0", "not plain text"),
    ],
)
def test_malformed_signers_file_is_rejected(trusted_key, tmp_path, line, expected_message):
    (tmp_path / "signers").write_text(line.replace("KEY", trusted_key.public_key))
    with pytest.raises(ForgestoreError, match=expected_message):
        allowed_signers.load_allowed_signers(tmp_path / "signers")


def test_private_key_is_rejected_without_quoting_it(trusted_key):
    with pytest.raises(ForgestoreError) as exc_info:
        allowed_signers.load_allowed_signers(trusted_key.path)
    key_lines = trusted_key.path.read_text().splitlines()
    assert not any(line in str(exc_info.value) for line in key_lines)
