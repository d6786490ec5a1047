"""`patchcanary watch` with a detector that can be made to hang: hanging.py never|native|interpreter ARGUMENTS..."""

import ctypes
import sys

from patchcanary.cli import main
from patchcanary.cli import watch as command
from patchcanary.monitor.monitor import Monitor


def _hang(holding_the_interpreter):
    """A deadlock in C, which no signal interrupts."""
    libc, mutex = (ctypes.PyDLL if holding_the_interpreter else ctypes.CDLL)(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def _main(hang, *arguments):
    if hang != "never":
        Monitor.update_all = lambda *_: _hang(hang == "interpreter")
    if hang == "interpreter":
        command._LONGEST_FREEZE_SECONDS = 3
    main(["watch", *arguments])


if __name__ == "__main__":
    _main(*sys.argv[1:])
