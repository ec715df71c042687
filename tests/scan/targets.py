"""Runs the kernels that a scan would have on a GPU, on a CPU."""

import contextlib
from unittest import mock

from branchax._kernels import cuda
from branchax._lanes import kernel_choice
from branchax._scan import lowering
from tests.kernels.emulator import Emulator, using


class _EmulatedGpu(Emulator):
    """Chooses between a thread and a warp as a GPU's back end does."""

    write = staticmethod(cuda.write)


@contextlib.contextmanager
def as_on_a_gpu():
    """Plans for a GPU, and emulates its kernels. A scan that cannot take them raises."""
    backend, build = _EmulatedGpu(dialect=None), lowering._kernels
    with (
        using(backend),
        mock.patch.dict(kernel_choice.BACKENDS, cuda=backend),
        mock.patch.object(lowering, "_kernels", lambda form, avals, _: build(form, avals, "cuda")),
    ):
        yield
