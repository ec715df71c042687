"""Random programs of one lane, made by taking random steps while JAX traces.

Every result is exact, so that any difference is a fault, and no rounding can flip a branch: floats
of any value are moved, compared and converted, but only small whole ones are added or multiplied.
Needs `jax.enable_x64`.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.kernels.values import BOOL, DTYPES, FLOATS, INTEGERS, random_values

I32, U32, F32 = map(np.dtype, ("int32", "uint32", "float32"))
MAX_SIZE = 1500
# On both sides of the sizes at which a target changes its loops or its kind of memory.
LENGTHS = 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 70, 260


def random_program(seed):
    """Returns a jaxpr, which is the same for the same seed."""
    scope = Scope(random.Random(seed), [], depth=0)
    types = [jax.ShapeDtypeStruct(scope.shape(), scope.dtype()) for _ in range(scope.between(2, 3))]
    types.append(scope.choice(types))  # Arrays of one type can swap places.

    def program(*args):
        scope.values += args
        scope.take_steps(scope.between(2, 4))
        ends = [x for x in scope.values[len(args) :] if id(x) not in scope.used]
        return [*ends, *(x for x in scope.values if scope.chance(0.1))]

    return jax.make_jaxpr(program)(*types)


class Scope:
    """The values that a step can read, and the random choices that it makes."""

    def __init__(self, rng, values, depth):
        self.rng, self.values, self.depth, self.used = rng, values, depth, set()
        self.choice, self.between = rng.choice, rng.randint

    def chance(self, probability):
        return self.rng.random() < probability

    def subset(self, items):
        return tuple(x for x in items if self.chance(0.5))

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def dtype(self):
        return self.choice([I32, F32] if self.chance(0.4) else DTYPES)

    def shape(self):
        shape = [self.choice(LENGTHS) for _ in range(self.choice([0, 1, 1, 1, 2, 2, 2, 3]))]
        if shape and self.chance(0.03):
            shape[self.rng.randrange(len(shape))] = 0
        return tuple(shape) if math.prod(shape) <= MAX_SIZE else self.shape()

    def take_steps(self, count):
        steps = STEPS + (CONTROL_FLOW if self.depth < 2 else [])
        for _ in range(count):
            results = jax.tree.leaves(self.choice(steps)(self))
            self.values += [x for x in results if x.size <= MAX_SIZE]

    def inner(self, *arguments):
        """Returns the scope of a loop's body or a branch, after some steps."""
        scope = Scope(self.rng, [*self.values, *arguments], self.depth + 1)
        scope.take_steps(self.between(0, 2 - self.depth))
        return scope

    def pick(self, accepts=lambda x: True):
        """Returns a value, most often a recent and unused one, or None if none is accepted."""
        values = [x for x in self.values if accepts(x)]
        if not values:
            return None
        unused = [x for x in values[-3:] if id(x) not in self.used]
        value = self.choice((unused or values[-2:]) if self.chance(0.6) else values)
        self.used.add(id(value))
        return value

    def filled(self):
        """Returns an array that has an axis and an element."""
        x = self.pick(lambda x: x.ndim and x.size)
        return self.array((self.choice(LENGTHS),), self.dtype()) if x is None else x

    def array(self, shape, dtype):
        """Returns an array of a given type, most often made from a value."""
        x = self.pick(lambda x: x.shape == shape) if self.chance(0.4) else None
        if x is None and self.chance(0.9):
            x = self.pick(lambda x: x.size)
        if x is None:
            rng = np.random.default_rng(self.rng.getrandbits(32))
            return jnp.asarray(random_values(rng, shape, dtype, 0.1))
        return lax.convert_element_type(self.resized(x, shape), dtype)

    def resized(self, x, shape):
        size = math.prod(shape)
        if x.shape == shape:
            return x
        if x.ndim >= len(shape) and all(n >= k for n, k in zip(x.shape, shape)):
            window = *shape, *[1] * (x.ndim - len(shape))
            return _random_slice(self, x, window).reshape(shape)
        if x.size < size:
            x = lax.broadcast(x, (-(-size // x.size),))
        return _random_slice(self, x.ravel(), (size,)).reshape(shape)

    def like(self, x):
        return self.array(x.shape, x.dtype)

    def indices(self, shape, dtype=None):
        """Half of the time they are small. The rest may be anything that their type holds."""
        x = self.array(shape, dtype or self.choice([I32, I32, *INTEGERS]))
        return x if self.chance(0.5) else x & x.dtype.type(self.choice([1, 3, 7]))

    def successor(self, x):
        """Returns what a loop or a branch makes of `x`: itself, an update, or another array."""
        if self.chance(0.5):
            return self.choice(UPDATES)(self, x) if x.ndim and x.size else self.like(x)
        return self.pick(lambda y: (y.shape, y.dtype) == (x.shape, x.dtype))


def _random_slice(s, x, shape):
    starts = [s.between(0, n - k) for n, k in zip(x.shape, shape)]
    return lax.slice(x, starts, [start + k for start, k in zip(starts, shape)])


def _exact(x, limit=4):
    """Makes floats whole and small, so that their sums are the same in any order."""
    if x.dtype not in FLOATS:
        return x
    return lax.rem(x.astype(I32), np.int32(limit)).astype(x.dtype)


def _number(x):
    return x.astype(I32) if x.dtype == BOOL else x


def _summable(x):
    """A half precision cannot count the terms of a long sum."""
    return _exact(x).astype(F32) if x.dtype in FLOATS[:2] else _exact(_number(x))


# Elementwise steps.


def _divide(x, y):
    """Never 0 / 0, which XLA makes 1 where it sees that both are one array, and otherwise -1."""
    return lax.div(x | x.dtype.type(1), y)


def binary(s):
    x = s.pick()
    y = s.like(x) if s.chance(0.7) else lax.broadcast(s.array((), x.dtype), x.shape)
    choices = [lax.max, lax.min, lax.lt, lax.ge, lax.eq, lax.ne]
    if x.dtype == BOOL or (x.dtype in INTEGERS and s.chance(0.2)):
        choices = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    elif s.chance(0.7):
        x, y, choices = _exact(x), _exact(y), [lax.add, lax.sub, lax.mul, lax.rem]
        if x.dtype in INTEGERS:
            choices += [
                _divide,
                lax.shift_left,
                lax.shift_right_arithmetic,
                lax.shift_right_logical,
            ]
    return s.choice(choices)(x, y)


def unary(s):
    x = s.pick()
    if x.dtype in FLOATS:
        return s.choice([lax.abs, lax.neg, lax.floor, lax.ceil, lax.round, lax.is_finite])(x)
    counts = [lax.neg, lax.sign, lax.clz, lax.population_count] if x.dtype != BOOL else []
    return s.choice([lax.bitwise_not, *counts])(x)


def select(s):
    x = s.pick()
    return lax.select(s.array(s.choice([(), x.shape]), BOOL), x, s.like(x))


def convert(s):
    return lax.convert_element_type(s.pick(), s.dtype())


def bitcast(s):
    """Only integers come out, since the bits of a NaN or a zero that was computed may differ."""
    x, new = _exact(_number(s.pick())), s.choice(INTEGERS)
    if new.itemsize > x.dtype.itemsize:
        x = _exact(s.array((*x.shape[:1], new.itemsize // x.dtype.itemsize), x.dtype))
    return lax.bitcast_convert_type(x, new)


def threefry(s):
    key = jax.random.wrap_key_data(s.array((2,), U32))
    return jax.random.bits(key, s.shape(), s.choice(INTEGERS[4:]))


# Steps that move elements.


def reshape(s):
    x = s.pick()
    shapes = [s.shuffled(x.shape), (x.size,), (*x.shape, 1), [n for n in x.shape if n != 1]]
    return x.reshape(s.choice(shapes))


def transpose(s):
    x = s.pick()
    return lax.rev(lax.transpose(x, s.shuffled(range(x.ndim))), s.subset(range(x.ndim)))


def strided_slice(s):
    x = s.pick()
    starts = [s.between(0, n // 2) for n in x.shape]
    stops = [s.between(start, n) if s.chance(0.3) else n for start, n in zip(starts, x.shape)]
    return lax.slice(x, starts, stops, [s.between(1, 3) for _ in x.shape])


def broadcast(s):
    x = s.pick()
    axis, shape = s.between(0, x.ndim), [s.between(1, 3) if n == 1 else n for n in x.shape]
    shape.insert(axis, s.between(1, 9))
    return lax.broadcast_in_dim(x, shape, [a for a in range(len(shape)) if a != axis])


def iota(s):
    x = _number(s.filled())
    return lax.max(x, lax.broadcasted_iota(x.dtype, x.shape, s.rng.randrange(x.ndim)))


def concatenate(s):
    x = s.filled()
    axis = s.rng.randrange(x.ndim)
    other = s.array((*x.shape[:axis], s.between(0, 4), *x.shape[axis + 1 :]), x.dtype)
    return lax.concatenate(s.shuffled([x, other, x][: s.between(2, 3)]), axis)


def pad(s):
    x = s.pick()
    padding = [(s.between(-(n // 2), 3), s.between(-(n // 2), 3), s.between(0, 2)) for n in x.shape]
    return lax.pad(x, s.array((), x.dtype), padding)


# Indexing.


def _window(s, shape):
    return tuple(s.choice([1, n, s.between(1, n)]) for n in shape)


def _starts(s, x):
    dtype = s.choice([I32, *INTEGERS])
    return [s.indices((), dtype) for _ in x.shape]


def dynamic_slice(s):
    x = s.filled()
    return lax.dynamic_slice(x, _starts(s, x), _window(s, x.shape), allow_negative_indices=False)


def update_slice(s, x):
    update = s.array(_window(s, x.shape), x.dtype)
    return lax.dynamic_update_slice(x, update, _starts(s, x), allow_negative_indices=False)


def _windows_at_indices(s, x):
    """Returns indices, a window, the shape of all the windows, and XLA's dimension numbers."""
    axes = s.shuffled(range(x.ndim))
    batched = [axes.pop()] if x.ndim > 1 and s.chance(0.3) else []
    indexed = axes[: s.between(1, len(axes))]
    window = [1 if axis in batched else k for axis, k in enumerate(_window(s, x.shape))]
    dropped = [axis for axis in sorted(axes) if window[axis] == 1 and s.chance(0.7)]
    positions = [s.choice([0, 1, 2, 3, 3, 5, 5, 11]) for _ in range(s.between(0, 1))]
    paired = [s.between(0, len(positions)) for _ in batched]
    for place, axis in zip(paired, batched):
        positions.insert(place, x.shape[axis])
    kept = [k for axis, k in enumerate(window) if axis not in (*dropped, *batched)]
    rank = len(positions) + len(kept)
    offsets = sorted(s.rng.sample(range(rank), len(kept)))
    sources = [iter(positions), iter(kept)]
    shape = tuple(next(sources[axis in offsets]) for axis in range(rank))
    numbers = map(tuple, (offsets, dropped, indexed, batched, paired))
    return s.indices((*positions, len(indexed))), window, shape, numbers


def gather(s):
    x = s.filled()
    indices, window, _, numbers = _windows_at_indices(s, x)
    mode = s.choice(["clip", "fill", "promise_in_bounds"])
    return lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), window, mode=mode)


def scatter(s, x):
    indices, _, shape, numbers = _windows_at_indices(s, x)
    updates, choices = s.array(shape, x.dtype), [lax.scatter, lax.scatter_max, lax.scatter_min]
    if x.dtype != BOOL and s.chance(0.4):
        x, updates, choices = _exact(x), _exact(updates), [lax.scatter_add]
    mode = s.choice(["clip", "drop", "drop"])
    return s.choice(choices)(x, indices, updates, lax.ScatterDimensionNumbers(*numbers), mode=mode)


def update_through_reshape(s, x):
    return update_slice(s, x.reshape(s.choice([(-1,), x.shape[::-1]]))).reshape(x.shape)


UPDATES = [update_slice, update_slice, scatter, scatter, update_through_reshape]


def update(s):
    return s.choice(UPDATES)(s, s.filled())


def update_and_reread(s):
    """The old array, or a view that was taken of it, is read after the update."""
    x = s.filled()
    old = s.choice([x, lax.rev(x, (0,)), x.ravel(), x[:1], lax.max(x, s.like(x))])
    new = s.choice(UPDATES)(s, x)
    return lax.min(new, s.resized(old, new.shape)), new if s.chance(0.5) else None


# Reductions.


def reduce(s):
    x = s.pick()
    axes = s.subset(range(x.ndim)) or tuple(range(x.ndim))
    if x.dtype == BOOL:
        return s.choice([lax.reduce_and, lax.reduce_or, lax.reduce_xor])(x, axes)
    if s.chance(0.5) or not x.size:
        return lax.reduce_sum(_summable(x), axes)
    products = [lax.reduce_prod, lax.reduce_xor] if x.dtype in INTEGERS else []
    return s.choice([lax.reduce_max, lax.reduce_min, *products])(x, axes)


def last_odd(s):
    """A reduction whose terms cannot be reordered."""
    x = s.filled().astype(I32)
    later = lambda x, y: lax.select((y & np.int32(1)) > 0, y, x)  # noqa: E731
    return lax.reduce(x * (x & np.int32(1)), np.int32(0), later, (x.ndim - 1,))


def argmax(s):
    x = s.filled()
    return s.choice([lax.argmax, lax.argmin])(x, s.rng.randrange(x.ndim), I32)


def cumulative(s):
    x, fun = _number(s.filled()), s.choice([lax.cumsum, lax.cummax, lax.cummin])
    return fun(_summable(x) if fun is lax.cumsum else x, s.rng.randrange(x.ndim), s.chance(0.5))


def _pooling(s, x):
    window = [s.between(1, min(n, 4)) for n in x.shape]
    padding = [(s.between(0, k - 1), s.between(0, k - 1)) for k in window]
    return window, [s.between(1, 2) for _ in window], padding


def pool(s):
    x = _summable(s.filled())
    lowest = -np.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
    identity, combine = s.choice([(0, lax.add), (lowest, lax.max)])
    dilations = [[s.choice([1, 1, 1, 2]) for _ in x.shape] for _ in range(2)]
    return lax.reduce_window(x, x.dtype.type(identity), combine, *_pooling(s, x), *dilations)


def unpool(s):
    x = _exact(s.filled().astype(F32))
    settings = _pooling(s, x)
    y, pull_back = jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, *settings), x)
    return pull_back(_exact(s.like(y)))


def product(s):
    x = _exact(_number(s.pick()))
    roles = [s.choice(["batch", "summed", "summed", "free"]) for _ in x.shape]
    shared = [axis for axis in s.shuffled(range(x.ndim)) if roles[axis] != "free"]
    order = s.shuffled([*shared, *[None] * s.between(0, 1)])
    columns = s.choice(LENGTHS if x.size < 100 else LENGTHS[:8])
    y = _exact(s.array(tuple(columns if a is None else x.shape[a] for a in order), x.dtype))
    axes = [[axis for axis in shared if roles[axis] == role] for role in ("summed", "batch")]
    numbers = [(each, [order.index(axis) for axis in each]) for each in axes]
    wider = F32 if x.dtype in FLOATS[:2] else I32 if x.dtype == np.int8 else None
    return lax.dot_general(x, y, numbers, preferred_element_type=wider)


def convolution(s):
    rank, dtype = s.between(1, 2), s.choice([F32, F32, I32, np.dtype(float)])
    features, batches = s.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    sizes, taps = ([s.between(1, most) for _ in range(rank)] for most in (7, 3))
    inputs, outputs = s.between(1, 3), s.choice([1, 2, 5]) * features * batches
    layouts = [s.shuffled(range(rank + 2)) for _ in range(3)]
    shapes = [s.between(1, 2) * batches, inputs * features, *sizes], [outputs, inputs, *taps]
    # Integers are small too: where they overflow, XLA's folding of constants differs from its code.
    image, kernel = (
        _exact(s.array(tuple(shape[layout.index(a)] for a in range(rank + 2)), F32)).astype(dtype)
        for shape, layout in zip(shapes, layouts)
    )
    strides, *dilations = ([s.choice([1, 1, 2, 3]) for _ in sizes] for _ in range(3))
    padding = [(s.between(-(n > 2), 3), s.between(-(n > 2), 3)) for n in sizes]
    numbers = lax.ConvDimensionNumbers(*map(tuple, layouts))
    return lax.conv_general_dilated(
        image, kernel, strides, padding, *dilations, numbers, features, batches
    )


def sort(s):
    x = s.filled()
    arrays = [x, *(s.array(x.shape, s.dtype()) for _ in range(s.between(0, 2)))]
    return lax.sort(arrays, s.rng.randrange(x.ndim), num_keys=s.between(1, len(arrays)))


def top_k(s):
    x = _exact(_number(s.filled()), 100)
    return lax.top_k(x, s.between(1, min(x.shape[-1], s.choice([3, 12]))))


# Loops and branches.


def _carry(s):
    return [s.pick() for _ in range(s.between(1, 3))]


def while_loop(s):
    limit = s.array((), I32) & 3

    def goes_on(state):
        count, carry = state
        scope = Scope(s.rng, [*s.values, *carry], s.depth + 1)
        return (count < limit) | ((count < 2) & scope.array((), BOOL))

    def body(state):
        count, carry = state
        scope = s.inner(count, *carry)
        return count + 1, [scope.successor(x) for x in carry]

    return lax.while_loop(goes_on, body, (np.int32(0), _carry(s)))[1]


def scan(s):
    rows = s.pick(lambda x: x.ndim and len(x) < 10)

    def body(carry, row):
        scope = s.inner(*jax.tree.leaves((row, carry)))
        return [scope.successor(x) for x in carry], scope.pick(lambda x: x.size < 300)

    return lax.scan(body, _carry(s), rows, 3 if rows is None else None, reverse=s.chance(0.3))


def branch(s):
    carry = _carry(s)

    def arm():
        scope = s.inner(*carry)
        return [scope.successor(x) for x in carry]

    # JAX would trace one function only once.
    arms = [lambda: arm() for _ in range(s.between(2, 3))]
    if len(arms) == 2:
        return lax.cond(s.array((), BOOL), *arms)
    return lax.switch(s.indices((), I32), arms)


STEPS = [
    *(binary, binary, binary, unary, select, convert, bitcast, threefry),
    *(reshape, reshape, transpose, strided_slice, broadcast, iota, concatenate, pad),
    *(dynamic_slice, gather, gather, update, update, update, update_and_reread),
    *(reduce, reduce, last_odd, argmax, cumulative, pool, unpool),
    *(product, convolution, sort, top_k),
]
CONTROL_FLOW = [while_loop, while_loop, scan, branch, branch, branch]
