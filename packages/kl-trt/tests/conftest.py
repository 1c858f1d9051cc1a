import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def runtime_folder():
    """Where `setup_runtimes.sh` installed the runtime of this name."""

    def find(name):
        root = os.environ.get("KL_TEST_RUNTIMES")
        if not root:
            pytest.skip("needs KL_TEST_RUNTIMES=DIR, after packages/kl-trt/tests/setup_runtimes.sh DIR")
        return Path(root) / name

    return find
