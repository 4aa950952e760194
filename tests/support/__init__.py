"""What the tests share: oracles, the tolerance rule, builders of calls, and models."""

import pytest

pytest.register_assert_rewrite("support.cases")
