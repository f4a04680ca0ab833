import os
from pathlib import Path

import pytest
from hosts import Site


@pytest.fixture(scope="session")
def site() -> Site:
    return Site(Path(os.environ["COPPICE_TEST_SCRATCH"]))
