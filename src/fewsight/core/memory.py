"""Recognising that memory has run out, and tuning the allocator."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from fewsight.core.errors import FewsightError

# Only CUDA's allocator has an exception of its own. The others raise a RuntimeError with these words.
_DEVICE_WORDS = ("out of memory", "_STATUS_ALLOC_FAILED", "Invalid buffer size")
_HOST_WORDS = ("DefaultCPUAllocator", "std::bad_alloc")

# The numbers by which glibc's mallopt knows two of its parameters.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_LARGEST_KEPT_BLOCK = 32 * 2**20
_MOST_KEPT = 2**30


def is_device_out_of_memory(error: BaseException) -> bool:
    """Tell whether CUDA or MPS could not allocate."""
    # The class is known by its name, so that commands without a network need not import PyTorch.
    if type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _DEVICE_WORDS)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether Python, NumPy or PyTorch could not allocate, on any device."""
    if isinstance(error, MemoryError) or is_device_out_of_memory(error):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _HOST_WORDS)


@contextmanager
def memory_faults_explained() -> Iterator[None]:
    """Turn a failure to allocate into an error for the user. It also works as a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_device_out_of_memory(error):
            raise FewsightError(
                "The GPU ran out of memory. Close other programs that use it and repeat the command, "
                "or use --device cpu or a smaller model."
            ) from error
        if is_out_of_memory(error):
            raise FewsightError(
                "This machine ran out of memory. Close other programs and repeat the command, "
                "or use fewer images or a smaller model."
            ) from error
        raise


def keep_freed_memory() -> None:
    """Ask glibc to hold on to freed blocks, up to 1 GiB, for the rest of the process.

    Otherwise it returns each step's activations to the system and takes a page fault for every 4 KiB
    of the next step's, which in a virtual machine can cost as much as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Setting either threshold stops glibc from adapting the other, so it is both or neither.
        if libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
            libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT)


def return_freed_memory() -> None:
    """Ask glibc to give back the freed blocks that lie between live ones, which it otherwise keeps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
