"""Run one harness for a minute. Extra arguments, such as `-max_total_time=600`, go to libFuzzer.

The corpus and failing inputs are saved in build/fuzz/NAME. To replay an input, pass its path.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["forgestore"]):
    from tests.fuzz.harnesses import HARNESSES
    from tests.helpers.common import PROJECT_ROOT

DEFAULT_OPTIONS = ["-max_total_time=60", "-timeout=5", "-rss_limit_mb=1024", "-max_len=32768"]


def main(name="", *options):
    if name not in HARNESSES:
        sys.exit(f"usage: python -m tests.fuzz {{{','.join(HARNESSES)}}} [-FLAG=VALUE | FILE]...")
    harness = HARNESSES[name]
    corpus = PROJECT_ROOT / "build/fuzz" / name / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        for index, seed in enumerate(harness.generate_seeds(Path(temp_directory))):
            (corpus / f"seed-{index}").write_bytes(seed)
    inputs = [str(corpus)] if all(option.startswith("-") for option in options) else []
    arguments = [
        sys.argv[0],
        *DEFAULT_OPTIONS,
        f"-artifact_prefix={corpus.parent}/",
        *options,
        *inputs,
    ]
    atheris.Setup(arguments, harness.check_input)
    atheris.Fuzz()


main(*sys.argv[1:])
