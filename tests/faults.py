"""Making each of the package's own calls fail, one after another."""

import inspect
import sys
import threading
from pathlib import Path

from lightning_pergrad.base import containment, torch_internals

_HOME, _AROUND = str(Path(containment.__file__).parents[1]), containment.__file__
#: These only lead into the code that catches.
_NETS = {"__torch_dispatch__", "__torch_function__", "together", "_call", "_drive", "_stop"}


def modes():
    """Those that are on torch's stacks."""
    return [*torch_internals.function_modes(), *torch_internals.dispatch_modes()]


class Injected(Exception):
    pass


class Faults:
    """Once it is armed, raises at the first call from our code to our code that has not failed yet."""

    def __init__(self, places):
        """Only calls that are made in these folders and files of the package fail."""
        self._places = tuple(str(Path(_HOME, place)) for place in places)
        self.failed, self._armed = [], False
        self._seen = set()

    def arm(self):
        self._armed = True
        sys.settrace(self._trace)

    def disarm(self):
        self._armed = False
        sys.settrace(None)

    def __enter__(self):
        """Threads that start in this block fail too."""
        threading.settrace(self._trace)
        return self

    def __exit__(self, *_):
        self.disarm()
        threading.settrace(None)

    def _trace(self, frame, *_):
        code, caller = frame.f_code, frame.f_back
        if not self._armed or caller is None or (place := (id(caller.f_code), caller.f_lasti, id(code))) in self._seen:
            return
        self._seen.add(place)
        source, target = caller.f_code.co_filename, code.co_filename
        # A generator is "called" again for each of its items.
        is_exempt = code.co_flags & inspect.CO_GENERATOR or code.co_name in _NETS or target == _AROUND
        if source.startswith(self._places) and target.startswith(_HOME) and not is_exempt:
            self._armed = False
            self.failed.append(f"{Path(source).name}:{caller.f_lineno} calls {code.co_name}")
            raise Injected(self.failed[-1])
