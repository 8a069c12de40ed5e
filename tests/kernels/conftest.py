from collections.abc import Iterator

import pytest

from batch_rl.kernels import native


@pytest.fixture(params=["avx512", "avx2", "portable"])
def each_instruction_set(request: pytest.FixtureRequest, library: native.Library) -> Iterator[None]:
    if request.param not in library.instruction_sets:
        pytest.skip(f"This CPU has no {request.param}.")
    before = library.instruction_set
    library.select(request.param)
    yield
    library.select(before)
