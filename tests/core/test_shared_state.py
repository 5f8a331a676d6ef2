"""Blocks that change process-wide state, overlapping so that the first to start is the first to end."""

import threading
import warnings

import pytest
import threadpoolctl
import torch
from torch import nn

from fewsight.core.generators import private_initialisation, seeded
from fewsight.core.threads import ignoring_warnings, limited_threads


def overlap(block):
    """The second thread enters while the first is inside, if the block lets it, and leaves after it."""
    has_entered = threading.Event()
    may_leave = threading.Event()

    def second():
        with block():
            has_entered.set()
            may_leave.wait()

    thread = threading.Thread(target=second)
    with block():
        thread.start()
        has_entered.wait(0.1)
    may_leave.set()
    thread.join()


def blas_threads():
    return [each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]


def test_only_the_named_warnings_are_ignored_and_only_within_the_block():
    with warnings.catch_warnings(action="error"):
        with ignoring_warnings(UserWarning, message="Glyph"):
            warnings.warn("Glyph 5 is missing", stacklevel=1)
            with pytest.raises(UserWarning):
                warnings.warn("Something else", stacklevel=1)
        overlap(ignoring_warnings)
        with pytest.raises(UserWarning):
            warnings.warn("Glyph 5 is missing", stacklevel=1)


def test_the_limit_on_blas_threads_is_put_back():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        overlap(lambda: limited_threads(1))
        assert blas_threads() == before


def test_the_global_generator_is_put_back():
    before = torch.get_rng_state()
    overlap(lambda: seeded(0, "test"))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_private_generator_gives_the_weights_that_the_global_one_gave():
    def weights(seeding):
        with seeding(3, "test"):
            layers = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Linear(7, 9))
            nn.init.trunc_normal_(layers[1].bias)
            return [*layers.parameters(), torch.rand(3), torch.randn(20), torch.empty(3).normal_()]

    torch.testing.assert_close(weights(private_initialisation), weights(seeded), rtol=0, atol=0)
