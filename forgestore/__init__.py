"""A git-native, content-addressed dataset manager for pools of coding-agent tasks.

Each public name is imported on first use, so that `forgestore --help` starts quickly.
`__init__.pyi` declares the same names for type checkers.
"""

from importlib import import_module

_MODULE_BY_NAME = {
    "AbsentError": "errors",
    "Added": "operations.ingest.batch",
    "Arrival": "operations.ingest.images",
    "Assessed": "catalog.task_summary",
    "Attempt": "operations.query.attempts",
    "Audit": "catalog.evidence",
    "Audited": "results.verdicts",
    "Bench": "catalog.bench",
    "Built": "operations.build.run",
    "Change": "operations.query.attempts",
    "Checked": "operations.ingest.add",
    "CheckedOut": "operations.checkout.run",
    "Collected": "operations.maintenance.gc",
    "Compared": "operations.query.attempts",
    "ConflictError": "errors",
    "DamageError": "errors",
    "Diff": "operations.query.diff",
    "Exported": "formats.output",
    "Finding": "results.verdicts",
    "ForgestoreError": "errors",
    "Gate": "catalog.evidence",
    "GateError": "errors",
    "Gated": "operations.gate.run",
    "Handled": "leaks.seal.plan",
    "ImageEntry": "image.view",
    "ImageView": "image.view",
    "ImagesAdded": "operations.ingest.images",
    "Judged": "results.verdicts",
    "LeakError": "errors",
    "Listed": "operations.images.query",
    "Loaded": "operations.images.export",
    "Match": "operations.query.overlap.match",
    "NotFoundError": "errors",
    "Problem": "errors",
    "Progress": "base.progress",
    "Published": "operations.images.push",
    "Pulled": "operations.sync.pull",
    "Pushed": "operations.sync.push",
    "Rates": "operations.query.stats",
    "Recorded": "operations.ingest.results",
    "Reported": "operations.report.page",
    "Restored": "operations.retire",
    "Retired": "operations.retire",
    "Revision": "storage.history.revision",
    "Saved": "operations.images.export",
    "Sealed": "leaks.seal_target",
    "SealedImage": "leaks.seal_target",
    "Shared": "operations.query.overlap.match",
    "Shown": "operations.query.show",
    "Standing": "operations.query.attempts",
    "Stats": "operations.query.stats",
    "Status": "operations.query.status",
    "Store": "api.store",
    "Task": "task.record",
    "Trimmed": "operations.pin.selection",
    "UsageError": "errors",
    "Verified": "operations.maintenance.verify",
    "audit_target": "leaks.audit_target",
    "check": "api.store",
    "checkout_from": "api.store",
    "seal_target": "leaks.seal_target",
    "verify_folder": "api.store",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name):
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'forgestore' has no attribute {name!r}")
    return getattr(import_module(f"forgestore.{_MODULE_BY_NAME[name]}"), name)


def __dir__():
    return __all__
