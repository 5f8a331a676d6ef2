"""Keeping freed memory for the next step."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 32 * 2**20
_MOST_KEPT = 2**30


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
