"""A trunk that several heads share."""

import functools
import inspect
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from branchax._base import checks
from branchax._lanes.switch.api import batched_switch
from branchax._lanes.vmap.api import vmap
from branchax.learn._batches import placed_like

Heads = str | Iterable[str] | None


class MultiHead(eqx.Module):
    """Maps one example to `{name: head(trunk(x))}`.

    The trunk and the heads are any modules or functions, even a `MultiHead`. A head of a head
    is called "outer/inner". Those that take a `key` get one of their own.

    >>> model = MultiHead(jnp.abs, {"double": lambda x: 2 * x, "root": jnp.sqrt})
    >>> print(model(-9.0, heads=["root"])["root"], model.route(["root", "double"], np.full(2, 4.0)))
    3.0 [2. 8.]
    """

    trunk: Callable[..., Any]
    heads: dict[str, Callable[..., Any]]
    names: tuple[str, ...] = eqx.field(static=True)  # In the order given: JAX sorts a dict.

    def __init__(self, trunk: Callable[..., Any], heads: Mapping[str, Callable[..., Any]]) -> None:
        if not isinstance(heads, Mapping) or not heads:
            raise TypeError(f"heads must be a dict of one or more modules, got {heads!r}.")
        for name in heads:
            if not isinstance(name, str) or not name or "/" in name:
                raise ValueError(f"A head's name must be a string without '/', got {name!r}.")
        for name, module in [("trunk", trunk), *((f"heads[{n!r}]", h) for n, h in heads.items())]:
            if not callable(module):
                raise TypeError(
                    f"{name} must be a module or function, got {type(module).__name__}."
                )
        self.trunk, self.heads, self.names = trunk, dict(heads), tuple(heads)

    def __call__(self, x: Any, *, key: Array | None = None, heads: Heads = None) -> dict[str, Any]:
        """Runs all heads, or only those in `heads`."""
        model = self if heads is None else only(self, heads)
        features = call(model.trunk, x, key, "")
        return {name: call(model.heads[name], features, key, name) for name in model.names}

    def route(self, index: Any, x: Any, *, key: Array | None = None, strategy: str = "auto") -> Any:
        """Sends each row of a batch through the trunk, and then through its own head alone.

        Args:
            index: `[B]` names, or positions in `names`. Under `jit`, a row whose position is out of
                range gets NaN.
            x: A pytree of `[B, ...]`. The heads' results must agree in structure and shape.
            key: Is split over the rows.
            strategy: As in `batched_switch`.
        """
        index = self._positions(index)
        checks.check_lanes("x", x, len(index))
        keys = None if key is None else placed_like(jax.random.split(key, len(index)), x)

        def on_rows(module: Callable[..., Any], name: str) -> Callable[..., Any]:
            return vmap(lambda row, key: call(module, row, key, name))

        heads = [on_rows(self.heads[name], name) for name in self.names]
        features = on_rows(self.trunk, "")(x, keys)
        try:
            results = batched_switch(index, heads, features, keys, strategy=strategy)
        except TypeError as error:
            error.add_note(f"The branches are the heads {list(self.names)}.")
            raise
        is_valid = (index >= 0) & (index < len(heads))
        return jax.tree.map(functools.partial(_blanked, is_valid), results)

    def _positions(self, index: Any) -> Array:
        if checks.is_concrete(index):
            index = np.asarray(index)
            checks.check_shape("index", index, ["rows"])
            if index.dtype.kind in "UO" or not len(index):
                check_heads("index", dict.fromkeys(index.tolist()), self.names)
                return jnp.array([self.names.index(name) for name in index], jnp.int32)
            if (wrong := index[(index < 0) | (index >= len(self.names))]).size:
                raise ValueError(
                    f"index must be from 0 to {len(self.names) - 1}, for the heads "
                    f"{list(self.names)}; got {wrong[0]}."
                )
        checks.check_shape("index", index, ["rows"])
        return jnp.asarray(index)


def _blanked(is_valid: Array, rows: Array) -> Array:
    """Gives the other rows what JAX reads out of bounds: NaN, or for an integer an extreme one."""
    blank = jnp.zeros(1, rows.dtype).at[1].get(mode="fill")
    return jnp.where(jnp.expand_dims(is_valid, range(1, rows.ndim)), rows, blank)


def call(module: Callable[..., Any], x: Any, key: Array | None, name: str) -> Any:
    """A module's key follows from its name, so it does not depend on which others run."""
    if (parameter := _key_parameter(module)) is None:
        return module(x)
    if key is None:
        return module(x, key=None) if parameter.default is parameter.empty else module(x)
    return module(x, key=jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode()))))


def _key_parameter(module: Callable[..., Any]) -> inspect.Parameter | None:
    """The module's parameter `key`, if it has one that is not bound already."""
    if isinstance(module, eqx.Partial):  # Its own signature hides its function's.
        module = functools.partial(module.func, *module.args, **module.keywords)
    if isinstance(module, functools.partial) and "key" in module.keywords:
        return None
    try:
        return inspect.signature(module).parameters.get("key")
    except ValueError:  # Some built-in functions have no signature.
        return None


def check_heads(
    argument: str, names: Iterable[Any], known: Iterable[str], kind: str = "heads"
) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise ValueError(f"{argument} names the head {name!r}, but the {kind} are {known}.")


def split(model: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the trunk and heads of a `MultiHead`, or of a `Sequential` that ends in one.

    Any other model is all trunk.
    """
    if isinstance(model, MultiHead):
        return model.trunk, {name: model.heads[name] for name in model.names}
    if type(model) is eqx.nn.Sequential and model.layers:
        trunk, heads = split(model.layers[-1])
        if heads:
            return eqx.nn.Sequential([*model.layers[:-1], _Layer(trunk)]), heads
    return model, {}


def check_split(model: Any) -> None:
    """Checks that to run what `split` returns is to run the model."""
    if not isinstance(model, MultiHead):
        check_split(model.layers[-1])
    elif type(model).__call__ is not MultiHead.__call__:
        raise TypeError(
            f"{type(model).__name__} has a __call__ of its own, which heads that learn apart "
            f"would bypass. Move that code into the trunk or a head, or give it one loss."
        )


def join(like: Any, trunk: Any, heads: dict[str, Any]) -> Any:
    """The inverse of `split(like)`."""
    if isinstance(like, MultiHead):
        model = object.__new__(type(like))  # A subclass keeps its class and its own fields.
        vars(model).update(vars(like), trunk=trunk, heads=heads, names=tuple(heads))
        return model
    *layers, last = trunk.layers
    return eqx.nn.Sequential([*layers, join(like.layers[-1], last.module, heads)])


class _Layer(eqx.Module):
    """`Sequential` hands every layer a key, which a trunk need not take."""

    module: Callable[..., Any]

    def __call__(self, x: Any, *, key: Array | None = None) -> Any:
        return call(self.module, x, key, "")


def paths(model: Any) -> list[str]:
    """The names of all heads, and of their heads."""
    heads = split(model)[1].items()
    return [path for n, head in heads for path in [n, *(f"{n}/{p}" for p in paths(head))]]


def only(model: Any, wanted: str | Iterable[str]) -> Any:
    """Returns the model without its other heads."""
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    check_heads("heads", wanted, paths(model))
    if not wanted:
        raise ValueError(f"heads must name one or more of {paths(model)}.")
    (trunk, heads), kept = split(model), {}
    for name, head in heads.items():
        inner = [path.removeprefix(f"{name}/") for path in wanted if path.startswith(f"{name}/")]
        if name in wanted or inner:
            kept[name] = head if name in wanted else only(head, inner)
    return join(model, trunk, kept)
