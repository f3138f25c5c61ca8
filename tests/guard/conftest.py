import contextlib
import functools

import pytest

from emulator import binaries, in_twin


@pytest.fixture(scope="module")
def apples_kernels(twin):
    """For a release of the plugin, the variables with which the stand-in runs its emulated kernels."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def variables(release):
            if binaries.why_unavailable():
                pytest.skip(binaries.why_unavailable())
            return servers.enter_context(in_twin.kernel_server(twin("2.18"), release)).variables

        yield variables
