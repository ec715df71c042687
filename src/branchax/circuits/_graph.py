"""Circuits written, or read, one node at a time."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax

from branchax._base import checks
from branchax.circuits._circuit import Circuit, check_circuit
from branchax.circuits._parts import Leaf, Part, Region, assemble, bottom_up, take_apart
from branchax.circuits._scopes import check_scopes
from branchax.circuits._tables import Columns


@dataclasses.dataclass(eq=False)
class Categorical:
    """A leaf: `variable` takes the value `c` with probability `probs[c]`."""

    variable: int
    probs: Any
    name: str | None = dataclasses.field(default=None, kw_only=True)
    children: ClassVar[tuple[()]] = ()

    def __post_init__(self) -> None:
        self.variable = checks.check_count(f"The variable of {_label(self)}", self.variable)
        self.probs = probabilities(f"The probs of {_label(self)}", self.probs)


@dataclasses.dataclass(eq=False)
class Gaussian:
    """A leaf: `variable` is normally distributed."""

    variable: int
    mean: float = 0.0
    std: float = 1.0
    name: str | None = dataclasses.field(default=None, kw_only=True)
    children: ClassVar[tuple[()]] = ()

    def __post_init__(self) -> None:
        self.variable = checks.check_count(f"The variable of {_label(self)}", self.variable)
        self.mean = checks.check_number(f"The mean of {_label(self)}", self.mean, -np.inf)
        self.std = checks.check_number(f"The std of {_label(self)}", self.std, 0)
        if self.std == 0:
            raise ValueError(f"The std of {_label(self)} must be positive, got 0.")


@dataclasses.dataclass(eq=False)
class Product:
    """Independent parts. The children must share no variable."""

    children: Sequence["Node"] = dataclasses.field(repr=False)
    name: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.children = _children(self)

    @property
    def terms(self) -> list[Sequence["Node"]]:
        return [self.children]


@dataclasses.dataclass(eq=False)
class Sum:
    """A mixture, with equal weights by default. The children must have the same variables."""

    children: Sequence["Node"] = dataclasses.field(repr=False)
    weights: Any = None
    name: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.children = _children(self)
        self.weights = probabilities(
            f"The weights of {_label(self)}", self.weights, len(self.children)
        )

    @property
    def terms(self) -> list[Sequence["Node"]]:
        return [[child] for child in self.children]


Node = Categorical | Gaussian | Product | Sum


def _label(node: Node) -> str:
    return (
        f"a {type(node).__name__}" if node.name is None else f"{type(node).__name__} {node.name!r}"
    )


def _children(node: Product | Sum) -> tuple[Node, ...]:
    if not hasattr(node.children, "__iter__"):
        raise TypeError(f"The children of {_label(node)} must be a list, got {node.children!r}.")
    if not (children := tuple(node.children)):
        raise ValueError(f"The children of {_label(node)} must not be empty.")
    for index, child in enumerate(children):
        _check_node(f"Child {index} of {_label(node)}", child)
    return children


def _check_node(name: str, node: Any) -> None:
    if not isinstance(node, Node):
        raise TypeError(
            f"{name} must be a Sum, Product, Categorical or Gaussian, got {type(node).__name__}."
        )


def probabilities(name: str, values: Any, count: int | None = None) -> np.ndarray:
    """Checks a distribution. If its length is known, None stands for the uniform one."""
    try:
        values = np.full(count, 1 / count) if values is None and count else np.array(values, float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a list of numbers, not traced; got {values!r}.") from None
    checks.check_shape(name, values, [count or "values"])
    if not ((values >= 0).all() and abs(values.sum() - 1) < 1e-4):
        raise ValueError(f"{name} must be at least 0 and sum to 1, got {values}.")
    return values


def log(probs: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probs)


def from_graph(root: Node) -> Circuit:
    """Checks and compiles a graph whose variables are 0 to V - 1. Nodes may share children.

    >>> a, b = Categorical(0, [0.5, 0.5]), Categorical(1, [0.75, 0.25])
    >>> print(np.exp(from_graph(Product([a, b])).log_prob([[1, 1], [-1, 0]])).round(3))
    [0.125 0.75 ]
    """
    _check_node("root", root)
    nodes = bottom_up(root, _checked_children)
    describe = functools.partial(_describe, nodes)
    columns = _columns([node for node in nodes if not node.children], describe)
    check_scopes(nodes, describe)
    num_parents = Counter(child for node in nodes for child in node.children)
    parts: dict[Node, Part] = {}

    def factors(child: Node) -> list[Part]:  # An unshared product costs no layer of its own.
        is_inlined = isinstance(child, Product) and num_parents[child] == 1 < len(child.children)
        return parts[child].children if is_inlined else [parts[child]]

    for node in nodes:
        if isinstance(node, Categorical):
            parts[node] = Leaf(node.variable, log(node.probs)[:, None])
        elif isinstance(node, Gaussian):
            parts[node] = Leaf(node.variable, np.array([[node.mean], [np.log(node.std)]]))
        elif isinstance(node, Sum) and len(node.children) > 1:
            parts[node] = Region(
                [[factors(c)] for c in node.children], log(node.weights)[:, None, None]
            )
        else:
            parts[node] = _product([parts[child] for child in node.children])
    top = parts[root]
    return assemble(top if isinstance(top, Region) else _product([top]), columns)


def _checked_children(node: Node) -> Sequence[Node]:
    node.__post_init__()  # Again, since it may have been edited.
    return node.children


def _product(factors: list[Part]) -> Region:
    return Region([[factors]], np.zeros((1, 1, 1)))


def _describe(nodes: list[Node], node: Node) -> str:
    """By its name, or else by the way to it."""
    if node.name is not None:
        return _label(node)
    parents = {child: (up, i) for up in nodes for i, child in enumerate(up.children)}
    parents.pop(nodes[-1], None)  # It has one if it is in a cycle.
    kind, steps = type(node).__name__, []
    while node in parents:
        node, index = parents[node]
        steps.append(f".children[{index}]")
    return f"The {kind} at root{''.join(reversed(steps))}"


def _columns(leaves: list[Any], describe: Callable[[Node], str]) -> Columns:
    counts: dict[int, int | None] = {}
    for leaf in leaves:
        count = len(leaf.probs) if isinstance(leaf, Categorical) else None
        if (first := counts.setdefault(leaf.variable, count)) != count:
            kinds = [f"categorical with {n} values" if n else "Gaussian" for n in (count, first)]
            raise ValueError(
                f"{describe(leaf)} makes variable {leaf.variable} {kinds[0]}, "
                f"but another leaf makes it {kinds[1]}."
            )
    if absent := set(range(len(counts))) - set(counts):
        raise ValueError(
            f"Variable {min(absent)} has no leaf. Number the variables from 0, without gaps."
        )
    return Columns(tuple(counts[variable] for variable in range(len(counts))))


def to_graph(circuit: Circuit) -> Node:
    """Writes any circuit out as nodes, to read its weights. Names are not kept."""
    check_circuit("circuit", circuit)
    units: dict[Part, list[Any]] = {}
    for part in bottom_up(root := take_apart(circuit)):
        if isinstance(part, Region):
            units[part] = _sums(part, units)
        elif circuit.num_values[part.variable] is None:
            units[part] = [Gaussian(part.variable, mean, np.exp(s)) for mean, s in part.table.T]
        else:
            units[part] = [Categorical(part.variable, softmax(logits)) for logits in part.table.T]
    return units[root][0]


def _sums(region: Region, units: dict[Part, list[Node]]) -> list[Node]:
    terms: list[Node] = []
    for layer in region.layers:
        inputs = [zip(*(units[child] for child in factors)) for factors in layer]
        for choice in itertools.product(*inputs):
            factors = [factor for unit in choice for factor in unit]
            terms.append(Product(factors) if len(factors) > 1 else factors[0])
    if len(terms) == 1 and len(region.children) > 1:
        return terms * region.width
    return [Sum(terms, softmax(logits.ravel())) for logits in region.logits.swapaxes(0, 1)]
