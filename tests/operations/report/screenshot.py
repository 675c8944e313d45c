"""Generate docs/report.png: `python -m tests.operations.report.screenshot`.

The store and the report are real. The tasks, gates, dates and results are randomly generated, and
no agent was run.
"""

import json
import random
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

from forgestore import Store
from tests.helpers.common import PROJECT_ROOT, make_tar, make_task
from tests.helpers.images import make_image
from tests.operations.report.browser import ReportBrowser

# Higher is easier.
MEAN_LOGIT_BY_SHAPE = {"bug-fix": 0.9, "refactor": 0.3, "feature": -0.5, "migration": -1.3}
BATCH_SIZES_BY_CAMPAIGN = {
    "synthetic-pilot": (14, 22),
    "synthetic-2": (48, 35, 61),
    "synthetic-3": (84, 40, 56),
}
ATTEMPTS_PER_TASK = 8


def make_store(directory):
    rng = random.Random(0)
    store = Store.init(directory / "store")
    clock = mock.Mock(**{"time.return_value": datetime(2026, 3, 2, 9, tzinfo=UTC).timestamp()})
    system_files = {
        f"usr/lib/{index}.so": rng.randbytes(30_000).hex().encode() for index in range(20)
    }
    logits = {}
    with mock.patch("forgestore.storage.history.revision.time", clock):
        for campaign, batch_sizes in BATCH_SIZES_BY_CAMPAIGN.items():
            for batch_size in batch_sizes:
                clock.time.return_value += rng.uniform(4, 12) * 86_400
                batch_directory = directory / f"batch-{len(logits)}"
                image_path = directory / "image.tar"
                for _ in range(batch_size):
                    name = f"synthetic-{len(logits):03}"
                    shape = rng.choice(list(MEAN_LOGIT_BY_SHAPE))
                    mean_logit = MEAN_LOGIT_BY_SHAPE[shape] + (len(batch_sizes) < 3)
                    logits[name] = rng.gauss(mean_logit, 1.6)
                    make_task(batch_directory / name, _make_task_files(rng), f'shape = "{shape}"')
                layer = make_tar(system_files | {"app/name": batch_directory.name.encode()})
                make_image(image_path, [layer])
                store.add(
                    batch_directory, campaign=campaign, image=image_path, note="synthetic tasks"
                )
            clock.time.return_value += 3 * 86_400
            if campaign == "synthetic-2":
                store.retire(rng.sample(sorted(logits), 19), note="duplicates")
            store.pin(f"{campaign}-gated", where="gate=pass")
        make_task(directory / "late" / "synthetic-unbuilt", metadata='shape = "feature"')
        store.add(directory / "late", campaign=campaign)
        results = [
            {"task_id": name, "attempt": str(index), "status": _sample_status(rng, logit)}
            for name, logit in logits.items()
            for index in range(ATTEMPTS_PER_TASK)
        ]
        (directory / "results.json").write_text(json.dumps({"results": results}))
        store.runs_add(directory / "results.json", name="synthetic")
    return store


def _make_task_files(rng):
    lines = (
        f"    total_{rng.getrandbits(48):x} = merge(left, right, {index})\n" for index in range(8)
    )
    solution = (
        f"#!/bin/sh\ncat > /app/main.py <<'END'\ndef run(left, right):\n{''.join(lines)}END\n"
    )
    empty_reward, oracle_reward = rng.choices([(0, 1), (1, 1), (0, 0)], [93, 4, 3])[0]
    gate_json = json.dumps({"empty": {"reward": empty_reward}, "oracle": {"reward": oracle_reward}})
    return {
        "solution/solve.sh": solution if rng.random() < 0.9 else "#!/bin/sh\nmake\n",
        "GATE.json": gate_json if rng.random() < 0.9 else None,
    }


def _sample_status(rng, logit):
    if rng.random() < 0.04:
        return "error"
    if rng.random() < 1 / (1 + 3**-logit):
        return "solved"
    return "stopped" if rng.random() < 0.2 else "failed"


def main():
    with tempfile.TemporaryDirectory() as temp_directory, ReportBrowser() as browser:
        report_path = Path(temp_directory, "report.html")
        make_store(Path(temp_directory)).report(report_path)
        height = browser.open_page(report_path).select_element("#storage").rect["y"]
        browser.open_page(report_path, height=int(height))
        browser.save_screenshot(PROJECT_ROOT / "docs" / "report.png")


if __name__ == "__main__":
    main()
