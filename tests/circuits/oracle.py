"""Circuits by their definition, one node at a time in NumPy, and the circuits to try."""

import functools
import itertools

import jax
import numpy as np
from scipy.stats import multivariate_normal, norm

from branchax import circuits
from branchax.circuits import Categorical, Gaussian, MultivariateGaussian, Product, Sum

KEY = jax.random.key(0)


def value(root, x, maximise=False):
    """The probability of each row of `x`, or that of its best tree and completion."""
    x = np.asarray(x, float)

    @functools.cache
    def at(node):
        if isinstance(node, Product):
            return np.prod([at(child) for child in node.children], axis=0)
        if isinstance(node, Sum):
            terms = np.array([w * at(child) for w, child in zip(node.weights, node.children)])
            return terms.max(0) if maximise else terms.sum(0)
        if isinstance(node, MultivariateGaussian):
            scores, slopes = standard_scores(x[:, node.variables], node.scales)
            densities = joint_density(node.mean, node.covariance, scores, maximise)
            return densities if maximise else densities * slopes
        cells = x[:, node.variable]
        if isinstance(node, Gaussian):
            scores, slopes = standard_scores(cells[:, None], node.scale and [node.scale])
            density = norm.pdf(
                np.where(np.isnan(cells), node.mean, scores[:, 0]), node.mean, node.std
            )
            return density if maximise else np.where(np.isnan(cells), 1, density * slopes)
        probs = node.probs[np.where(cells >= 0, cells, 0).astype(int)]
        return np.where(cells >= 0, probs, node.probs.max() if maximise else 1)

    return at(root)


def standard_scores(cells, scales):
    """The scores of `[rows, D]` cells inside their ranges, and each row's Jacobian."""
    if scales is None:
        return cells, 1
    centre, width, shift, spread = np.array(scales).T[:4]
    slopes = 1 / spread / np.hypot(width, cells - centre)
    return (np.arcsinh((cells - centre) / width) - shift) / spread, np.nanprod(slopes, 1)


def conditional(mean, covariance, row):
    """The mean and covariance of a whole row, given its observed cells."""
    seen = ~np.isnan(row)
    gain = covariance[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    return mean + gain @ (row - mean)[seen], covariance - gain @ covariance[seen]


def joint_density(mean, covariance, x, maximise):
    if maximise:
        x = np.array([conditional(mean, covariance, row)[0] for row in x])
    densities, is_seen = np.ones(len(x)), ~np.isnan(x)
    for seen in filter(np.any, np.unique(is_seen, axis=0)):
        rows, block = (is_seen == seen).all(1), covariance[np.ix_(seen, seen)]
        densities[rows] = multivariate_normal(mean[seen], block).pdf(x[rows][:, seen])
    return densities


def all_rows(num_values, lowest=0):
    return np.array(list(itertools.product(*(range(lowest, count) for count in num_values))))


def agree(partial, whole):
    """[partial rows, whole rows]: whether the whole row is a completion."""
    return ((partial[:, None] < 0) | (partial[:, None] == whole)).all(-1)


def random_graph(seed, num_values, zeros=False):
    """Sums and products that share children. With `zeros`, some weights are 0."""
    rng, made = np.random.default_rng(seed), {}

    def distribution(size):
        probs = rng.dirichlet(np.ones(size))
        if zeros and size > 1 and rng.random() < 0.6:
            probs[rng.integers(size)] = 0
        return probs / probs.sum()

    def node(scope, depth):
        if made.get(scope) and rng.random() < 0.4:
            return made[scope][rng.integers(len(made[scope]))]
        if depth < 4 and rng.random() < 0.9 - depth / 6:
            children = [node(scope, depth + 1) for _ in range(rng.integers(1, 4))]
            new = Sum(children, distribution(len(children)))
        elif len(scope) > 1:
            parts = np.array_split(rng.permutation(scope), rng.integers(2, len(scope) + 1))
            new = Product([node(tuple(sorted(part)), depth + 1) for part in parts])
        elif count := num_values[scope[0]]:
            new = Categorical(scope[0], distribution(count))
        else:
            new = Gaussian(scope[0], rng.normal(), rng.uniform(0.5, 1.5))
        made.setdefault(scope, []).append(new)
        return new

    everything = tuple(range(len(num_values)))
    return Sum([node(everything, 0) for _ in range(3)], distribution(3))


def table(seed, num_values, num_rows, missing=0.0):
    """Rows from two clusters, so that the columns depend on each other."""
    rng = np.random.default_rng(seed)
    cluster = rng.integers(2, size=num_rows)
    columns = [
        np.where(rng.random(num_rows) < 0.8, cluster % count, rng.integers(count, size=num_rows))
        if count
        else rng.normal(3 * cluster, 0.5)
        for count in num_values
    ]
    x = np.stack(columns, axis=1).astype(float)
    return np.where(rng.random(x.shape) < missing, np.nan, x)


def every_structure(num_values):
    """One circuit with all the kinds of layer in it."""
    by_hand = circuits.from_graph(random_graph(0, num_values))
    data, options = table(0, num_values, 50), {"kinds": by_hand.columns, "key": KEY}
    components = [
        circuits.hidden_chow_liu(data, num_latents=3, **options),
        circuits.rat_spn(data, depth=1, num_repetitions=2, num_leaves=3, **options),
        circuits.dense_regions(data, num_decompositions=2, num_sums=2, num_leaves=2, **options),
        by_hand,
    ]
    return circuits.mixture(components, [0.1, 0.2, 0.3, 0.4])
