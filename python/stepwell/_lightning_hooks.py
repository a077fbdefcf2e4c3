"""Wraps Lightning's methods, where it has no public hook."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import lightning

from ._errors import UnsupportedError


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise UnsupportedError(
                f"Lightning {lightning.__version__} has no {name}, which stepwell relies on; "
                "install Lightning 2.6"
            )


def wrap_class(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """For good. `wrapper` is given the method, and then its arguments."""
    require(owner, name)
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(method, *arguments, **named)

    setattr(owner, name, wrapped)


class Hooks(contextlib.ExitStack):
    """Wraps the methods of one Trainer's parts, until it is closed."""

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        require(owner, name)
        self.replace(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def replace(self, owner: object, name: str, value: object) -> None:
        self.enter_context(mock.patch.object(owner, name, value))

    def keep_until(self, owner: object, name: str) -> None:
        """Closes just before that method runs, and not at the end of the `with` block."""

        def close_first(method: Callable[[], None]) -> None:
            try:
                kept.close()
            finally:
                method()

        self.wrap(owner, name, close_first)
        kept = self.pop_all()
