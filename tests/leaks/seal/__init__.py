import pytest

pytest.register_assert_rewrite("tests.leaks.seal.support")
