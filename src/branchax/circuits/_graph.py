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
from branchax.circuits._columns import Codes, Column, Columns, Quantity
from branchax.circuits._joint import to_covariance, to_factor
from branchax.circuits._parts import JointLeaf, Leaf, Part, Region, assemble, bottom_up, take_apart
from branchax.circuits._scales import Scale
from branchax.circuits._scopes import check_scopes


@dataclasses.dataclass(eq=False)
class Categorical:
    """A leaf: `variable` takes the value `c` with probability `probs[c]`.

    >>> from_graph(Categorical(0, [0.2, 0.3, 0.5])).num_values
    (3,)

    Args:
        variable: The position of its column, from 0.
        probs: `[C]` probabilities that sum to 1. A zero stays zero in `fit`.
        name: What error messages call this node.

    Raises:
        ValueError: If `variable` is negative, or `probs` is not a distribution.
    """

    variable: int
    probs: Any
    name: str | None = dataclasses.field(default=None, kw_only=True)
    children: ClassVar[tuple[()]] = ()

    def __post_init__(self) -> None:
        self.variable = checks.check_count(f"The variable of {_label(self)}", self.variable)
        self.probs = probabilities(f"The probs of {_label(self)}", self.probs)

    @property
    def variables(self) -> list[int]:
        return [self.variable]


@dataclasses.dataclass(eq=False)
class Gaussian:
    """A leaf: `variable` is normally distributed, or with a `scale`, its score on that is.

    >>> from_graph(Gaussian(0, mean=3, std=2)).num_values
    (None,)

    Args:
        variable: The position of its column, from 0.
        mean: The mean.
        std: The standard deviation.
        scale: The map from the column's values to standard scores, which `to_graph` sets for a
            circuit that was built from data. In one graph, all Gaussians have one or none does.
        name: What error messages call this node.

    Raises:
        ValueError: If `variable` is negative, a number is not finite, or `std` is not positive.
    """

    variable: int
    mean: float = 0.0
    std: float = 1.0
    scale: Scale | None = dataclasses.field(default=None, kw_only=True, repr=False)
    name: str | None = dataclasses.field(default=None, kw_only=True)
    children: ClassVar[tuple[()]] = ()

    def __post_init__(self) -> None:
        self.variable = checks.check_count(f"The variable of {_label(self)}", self.variable)
        self.mean = checks.check_number(f"The mean of {_label(self)}", self.mean, -np.inf)
        self.std = checks.check_number(f"The std of {_label(self)}", self.std, 0)
        if self.std == 0:
            raise ValueError(f"The std of {_label(self)} must be positive, got 0.")

    @property
    def variables(self) -> list[int]:
        return [self.variable]


@dataclasses.dataclass(eq=False)
class MultivariateGaussian:
    """A leaf: D `variables` are jointly normal, or with `scales`, their scores on those are.

    >>> from_graph(MultivariateGaussian([0, 1], [0, 0], [[1, 0.5], [0.5, 1]])).num_values
    (None, None)

    Args:
        variables: `[D]` distinct positions of columns.
        mean: `[D]`.
        covariance: `[D, D]`, symmetric and positive definite.
        scales: A `scale` for each variable, as in `Gaussian`.
        name: What error messages call this node.

    Raises:
        ValueError: If a variable repeats, the shapes disagree, or a number is not finite, or if
            `covariance` is not symmetric and positive definite.
    """

    variables: Sequence[int]
    mean: Any
    covariance: Any
    scales: Sequence[Scale] | None = dataclasses.field(default=None, kw_only=True, repr=False)
    name: str | None = dataclasses.field(default=None, kw_only=True)
    children: ClassVar[tuple[()]] = ()

    def __post_init__(self) -> None:
        label, size = _label(self), np.size(self.variables)
        checks.check_shape(f"The variables of {label}", np.array(self.variables), ["D"])
        self.variables = [checks.check_count(f"A variable of {label}", v) for v in self.variables]
        if not 0 < size == len(set(self.variables)) == len(self.scales or self.variables):
            raise ValueError(f"{label} must have distinct variables, and a scale for each if any.")
        self.mean, self.covariance = np.array(self.mean, float), np.array(self.covariance, float)
        checks.check_shape(f"The mean of {label}", self.mean, [size])
        checks.check_shape(f"The covariance of {label}", self.covariance, [size, size])
        if not (np.isfinite(self.mean).all() and np.isfinite(self.covariance).all()):
            raise ValueError(f"The mean and covariance of {label} must be finite.")
        is_symmetric = np.allclose(self.covariance, self.covariance.T)
        if not is_symmetric or np.linalg.eigvalsh(self.covariance).min() <= 0:
            raise ValueError(f"The covariance of {label} must be symmetric and positive definite.")


@dataclasses.dataclass(eq=False)
class Product:
    """A product node, whose children are independent.

    >>> from_graph(Product([Categorical(0, [0.5, 0.5]), Gaussian(1)])).num_values
    (2, None)

    Args:
        children: One or more nodes. They must share no variable, which `from_graph` checks.
        name: What error messages call this node.

    Raises:
        TypeError: If a child is not a node.
        ValueError: If there are no children.
    """

    children: Sequence["Node"] = dataclasses.field(repr=False)
    name: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.children = _children(self)

    @property
    def terms(self) -> list[Sequence["Node"]]:
        return [self.children]


@dataclasses.dataclass(eq=False)
class Sum:
    """A sum node: a mixture of its children.

    >>> print(Sum([Gaussian(0, mean=-1), Gaussian(0, mean=1)]).weights)
    [0.5 0.5]

    Args:
        children: N nodes. They must have the same variables, which `from_graph` checks.
        weights: `[N]` probabilities that sum to 1; equal by default.
        name: What error messages call this node.

    Raises:
        TypeError: If a child is not a node.
        ValueError: If there are no children, or `weights` is not a distribution over them.
    """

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


Node = Categorical | Gaussian | MultivariateGaussian | Product | Sum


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
        raise TypeError(f"{name} must be a Sum, a Product or a leaf, got {type(node).__name__}.")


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

    Args:
        root: A `Sum`, a `Product` or a leaf.

    Returns:
        The circuit with that distribution.

    Raises:
        TypeError: If `root` is not a node.
        ValueError: If a sum's children have different variables, a product's children share one, a
            variable has no leaf or leaves of different kinds, or the graph has a cycle.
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
        elif isinstance(node, MultivariateGaussian):
            factor = to_factor(node.covariance[None])
            parts[node] = JointLeaf(list(node.variables), node.mean[None], factor)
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
    """Names a node for an error message: by its `name`, or else by its path from the root."""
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
    kinds: dict[int, Column] = {}
    for leaf in leaves:
        for variable, kind in zip(leaf.variables, _kinds(leaf)):
            if (first := kinds.setdefault(variable, kind)) != kind:
                raise ValueError(
                    f"{describe(leaf)} makes variable {variable} {_in_words(kind)}, "
                    f"but another leaf makes it {_in_words(first)}."
                )
    if absent := set(range(len(kinds))) - set(kinds):
        raise ValueError(
            f"Variable {min(absent)} has no leaf. Number the variables from 0, without gaps."
        )
    if len({kind.scale is None for kind in kinds.values() if isinstance(kind, Quantity)}) > 1:
        raise ValueError("Either all Gaussian leaves must have scales, or none.")
    return Columns(tuple(kinds[variable] for variable in range(len(kinds))))


def _kinds(leaf: Categorical | Gaussian | MultivariateGaussian) -> list[Column]:
    if isinstance(leaf, Categorical):
        return [Codes(len(leaf.probs))]
    if isinstance(leaf, Gaussian):
        return [Quantity(leaf.scale)]
    return [Quantity(scale) for scale in leaf.scales or [None] * len(leaf.variables)]  # type: ignore[list-item]


def _in_words(kind: Column) -> str:
    if isinstance(kind, Quantity):
        return "Gaussian" if kind.scale is None else f"Gaussian on {kind.scale}"
    return f"categorical with {kind.num_values} values"


def to_graph(circuit: Circuit) -> Node:
    """Returns any circuit as nodes, to read its weights. Names and labels are not kept.

    If the circuit was built from data, its Gaussians are over standard scores, and each holds its
    `scale`. `scale.to_values(np.array(leaf.mean))` is the median in the column's own units.

    >>> root = to_graph(from_graph(Sum([Gaussian(0, -1), Gaussian(0, 1)], [0.25, 0.75])))
    >>> print(root.weights.round(2))
    [0.25 0.75]

    Args:
        circuit: One circuit, outside of any JAX transformation.

    Returns:
        The root of a graph with the same distribution. It has a node for every unit and term, so
        that of a large circuit is very large.

    Raises:
        TypeError: If `circuit` is not a `Circuit`, or its weights are traced.
        ValueError: If it is several circuits stacked together.
    """
    check_circuit("circuit", circuit)
    scales: list[Any] = [getattr(kind, "scale", None) for kind in circuit.columns]
    units: dict[Part, list[Any]] = {}
    for part in bottom_up(root := take_apart(circuit)):
        if isinstance(part, Region):
            units[part] = _sums(part, units)
        elif isinstance(part, JointLeaf):
            own = [scales[v] for v in part.variables] if any(scales) else None
            units[part] = [
                MultivariateGaussian(part.variables, mean, covariance, scales=own)
                for mean, covariance in zip(part.mean, to_covariance(part.factor))
            ]
        elif circuit.num_values[v := part.variable] is None:
            units[part] = [
                Gaussian(v, mean, np.exp(s), scale=scales[v]) for mean, s in part.table.T
            ]
        else:
            units[part] = [Categorical(v, softmax(logits)) for logits in part.table.T]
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
