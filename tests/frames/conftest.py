import pytest

from batch_rl.frames import native


@pytest.fixture(scope="session")
def library():
    return native.library() or pytest.skip("The native code for frames was not built.")
