import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def two_steps(tmp_path_factory):
    """An exported bundle of `lens_models.two_steps`, for the reference backend."""
    import lens_models

    import kernel_lens as kl

    return kl.compile(**lens_models.two_steps(), name="two steps", backends="reference").export(
        tmp_path_factory.mktemp("bundles") / "two_steps"
    )
