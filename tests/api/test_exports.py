"""Test the names that the package exports."""

import runpy

import forgestore
from tests.helpers.common import PROJECT_ROOT


def test_stub_and_package_export_the_same_objects():
    stub = runpy.run_path(PROJECT_ROOT / "forgestore/__init__.pyi")
    stub_exports = {name: value for name, value in stub.items() if not name.startswith("_")}
    assert stub_exports == {name: getattr(forgestore, name) for name in forgestore.__all__}
