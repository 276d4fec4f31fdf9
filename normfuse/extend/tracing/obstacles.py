"""These are the two ways in which a function is not fused: it is refused, or it is wrong."""

import inspect
import linecache
import os
from collections.abc import Callable, Mapping

import torch

_LIBRARIES = (
    os.path.dirname(torch.__file__),
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
)


class Unfusable(BaseException):
    """The function is right, but must run in PyTorch. No `except Exception` in it catches this."""


class NotForKernels(Unfusable):
    """The cause is the product, and not the function."""


def users_line() -> str:
    """Returns the place in the user's code from which this was reached, with its text."""
    frame = inspect.currentframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith((*(folder + os.sep for folder in _LIBRARIES), "<eval_with_key>")):
            return _describe(path, frame.f_lineno)
        frame = frame.f_back
    return "an unknown line"


def check_keywords(function: Callable[..., object], keywords: Mapping[str, object]) -> None:
    """Raises if the function cannot be called with a product and these keywords."""
    callee = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        inspect.signature(callee).bind(None, **keywords)
    except TypeError as error:
        code = getattr(inspect.unwrap(getattr(callee, "func", callee)), "__code__", None)
        place = _describe(code.co_filename, code.co_firstlineno) if code else repr(function)
        given = ", ".join(("the product", *keywords))
        raise TypeError(f"fusion cannot be called with {given}: {error}, at {place}") from None
    except ValueError:  # A built-in has no signature to show.
        return


def _describe(path: str, number: int) -> str:
    text = linecache.getline(path, number).strip()
    return f"{path}, line {number}" + (f": {text}" if text else "")
