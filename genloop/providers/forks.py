"""Sessions that a forked child inherits. Their threads do not exist there."""

import ctypes
import os
import sys
import weakref

_sessions: "weakref.WeakSet[object]" = weakref.WeakSet()


def never_destroy_in_a_child(session: object) -> None:
    """A session's destructor waits for its threads, so the child would hang, even as it exits."""
    _sessions.add(session)


def _leak_sessions() -> None:
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leak_sessions)
