"""Test that the audit finds a leak in each seal test case before sealing, and none after."""

import json

import pytest

from forgestore import audit_target
from tests.helpers.common import make_task
from tests.helpers.images import make_image
from tests.leaks.audit.support import make_diff, make_directory_layer
from tests.leaks.seal.cases import CASES, get_seal_mode
from tests.leaks.seal.rare_cases import RARE_CASES, RECENT_GIT_CASES
from tests.leaks.seal.repository_builder import CALC_SOURCE
from tests.leaks.seal.support import build_or_skip_case, seal_in_place

# These cases expose at most a commit message, a name or an id.
NON_LEAKING_CASES = {"clean", "commit-editmsg", "config-names", "index-locked", "description"}


def make_solution_variants(solution):
    return [
        {"solution/gold.patch": make_diff(CALC_SOURCE, solution, "a/src/calc.py", "b/src/calc.py")},
        {"solution/solve.sh": f"cat > src/calc.py <<'EOF'\n{solution}EOF\n"},
        {"solution/calc.py": solution},
    ]


@pytest.mark.parametrize("name", CASES | RARE_CASES | RECENT_GIT_CASES)
def test_case_leaks_until_sealed(tmp_path, monkeypatch, name):
    directory = build_or_skip_case(tmp_path / "case", name, monkeypatch)
    image = tmp_path / "image.tar"
    mode = get_seal_mode(directory)
    code_marker = json.loads((directory / "case.json").read_text())["markers"]["code"]
    (directory / "case.json").unlink()
    variants = make_solution_variants(f"{CALC_SOURCE}def solve():\n    return '{code_marker}'\n")
    tasks = [make_task(tmp_path / f"task{index}", files) for index, files in enumerate(variants)]

    def collect_verdicts():
        # Some cases contain absolute paths, so the image has them at their original location.
        make_image(
            image,
            [make_directory_layer(directory, f"{directory}/"[1:])],
            WorkingDir=f"{directory}/repo",
        )
        verdicts_without_task = {audit_target(target).verdict for target in (directory, image)}
        target_task_pairs = [(directory, tasks[len(name) % 3]), *((image, task) for task in tasks)]
        verdicts_with_task = {
            audit_target(target, task=task).verdict for target, task in target_task_pairs
        }
        return verdicts_without_task, verdicts_with_task

    expected = "unproven" if name in NON_LEAKING_CASES else "leak"
    assert collect_verdicts() == ({"unproven" if name == "hooks" else expected}, {expected})
    seal_in_place(directory, mode)
    # One added line is not enough for `clean`.
    assert collect_verdicts() == ({"unproven"}, {"unproven"})
