"""Giving freed memory back to the system."""

import ctypes
import platform


def trim() -> None:
    """glibc keeps freed tensors of up to 32 MB, and on JAX rarely reuses their memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
