"""Tells the built-in selection functions and qtransforms, ours and mctx's, from any other."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax


def match_built_in(
    fun: Any, built_ins: Iterable[Callable[..., Any]], num_args: int
) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """Sees through keyword partials. Returns the built-in that `fun` is, and all its settings."""
    keywords: dict[str, Any] = {}
    while type(fun) in (functools.partial, jax.tree_util.Partial) and not fun.args:
        fun, keywords = fun.func, {**fun.keywords, **keywords}
    mctx = sys.modules.get("mctx")  # Whoever holds one of its functions has imported it.
    for built_in in built_ins:
        if fun is built_in or fun is getattr(mctx, built_in.__name__, built_in):
            call = inspect.signature(fun).bind(*[None] * num_args, **keywords)
            call.apply_defaults()
            settings = dict(list(call.arguments.items())[num_args:])
            is_known = settings.keys() <= inspect.signature(built_in).parameters.keys()
            return (built_in, settings) if is_known else None
    return None
