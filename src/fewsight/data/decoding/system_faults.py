"""Telling a failure of the system, which may pass, from a file that is damaged or not there."""

import errno

from fewsight.core.errors import MachineFault

_ABOUT_THE_FILE = (
    None,  # Decoders raise OSError without a number.
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EILSEQ,
    # A damaged header can ask to seek anywhere.
    errno.EINVAL,
    errno.EOVERFLOW,
    errno.EFBIG,
)


def is_system_fault(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno not in _ABOUT_THE_FILE


def raise_if_system_fault(error: BaseException, path: object = None) -> None:
    """Stop the command, as leaving the file out would let a passing fault change the result."""
    if isinstance(error, OSError) and is_system_fault(error):
        raise MachineFault(
            f"Cannot read {error.filename or path or 'an image'}: {error.strerror}. Check the disk or the "
            "connection, then repeat the command."
        ) from error
