"""What tests share: toy models, servers and clients, generated input, and the oracles to compare with."""

import pytest

pytest.register_assert_rewrite("support.harness", "support.scheduling")
