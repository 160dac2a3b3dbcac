import signal

import pytest


@pytest.fixture
def default_sigint_handler():
    """Make SIGINT raise KeyboardInterrupt, because a shell's background jobs ignore the signal."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)
