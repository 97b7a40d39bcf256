import os
from pathlib import Path

import pytest


@pytest.fixture
def outside_data():
    """Traces and samples by others, which are not in this repository. docs/testing.md lists them."""
    if "SPOTFALL_DATA" not in os.environ:
        pytest.skip("SPOTFALL_DATA is not set")
    return Path(os.environ["SPOTFALL_DATA"])
