"""scikit-learn estimators, each of which averages a few circuits. They need the extra `sklearn`.

`X` is an array or a data frame, with gaps, text and dates as they come. A negative number is
always a value here: only NaN, None and their like are gaps.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
import optax
from scipy.special import logsumexp

try:
    from sklearn import base
except ModuleNotFoundError as error:
    raise ImportError("These estimators need scikit-learn: install branchax[sklearn].") from error
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from branchax._base import checks
from branchax.circuits import _frames, _matching, _tables
from branchax.circuits._chow_liu import build_tree
from branchax.circuits._circuit import Circuit
from branchax.circuits._columns import Codes, Columns
from branchax.circuits._fitting import MOST_EPOCHS, fit, most_epochs
from branchax.circuits._kinds import Kinds, read_columns
from branchax.circuits._queries import Posterior
from branchax.circuits._scales import Scale
from branchax.circuits._starts import generator
from branchax.circuits._tables import Table

__all__ = ["CircuitClassifier", "CircuitDensity", "CircuitImputer"]

Seed = int | np.random.RandomState | None

_BLOCK_PROBS = 1 << 24  # The most probabilities in one posterior.
_OPTIMIZER = optax.adam(0.003)  # One object, so that all fits share compiled code.
_LEAST_ROWS_TO_TUNE = 100  # With fewer, the held-out rows cannot tell a gain from noise.
_SHRINKAGE = 0.25  # Less than a density wants: classes differ in their covariances too.
_SAMPLED_ROWS = 4096


class _Ensemble(base.BaseEstimator):
    """Reading tables, and fitting the circuits."""

    num_circuits: int
    num_latents: int | None
    kinds: Kinds
    random_state: Seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: Any, *, is_new: bool) -> Table:
        if not _frames.is_frame(X):
            cells = X if hasattr(X, "dtype") else np.asarray(X, object)
            has_text = cells.dtype.kind in "OU" and any(isinstance(c, str) for c in cells.flat)
            X = check_array(
                cells if has_text else X,
                dtype=None if has_text else [np.float64, np.float32],
                ensure_all_finite=False if has_text else "allow-nan",
                estimator=self,
            )
        validate_data(self, X, reset=is_new, skip_check_array=True)
        return _tables.read_rows("X", X)

    def _learn_columns(self, X: Any) -> Table:
        table = self._read(X, is_new=True)
        table, self.columns_ = read_columns(table, None, self.kinds, may_have_codes=False)
        return table

    def _match(self, X: Any) -> Table:
        check_is_fitted(self, "circuits_")
        return _matching.match(self._read(X, is_new=False), self.columns_)

    def _keys(self) -> list[jax.Array]:
        count = checks.check_count("num_circuits", self.num_circuits, 1)
        rng = check_random_state(self.random_state)
        return [_key(rng) for _ in range(count)]

    def _fit_circuits(self, table: Table) -> None:
        self.circuits_: list[Circuit] = []
        for key in self._keys():
            start_key, fit_key = jax.random.split(key)
            start = build_tree(table, self.columns_, start_key, self.num_latents)
            self.circuits_.append(fit(start, table.cells, key=fit_key, progress=False)[0])

    def _posteriors(self, cells: np.ndarray) -> Iterator[Posterior]:
        """Yields the average of the circuits' posteriors, for a block of rows at a time."""
        # float32 would round a date or a large number, but not its distance from the centre.
        columns, centres = self.circuits_[0].columns.centred()
        circuits = [dataclasses.replace(circuit, columns=columns) for circuit in self.circuits_]
        size = max(_BLOCK_PROBS // max(columns.category_cells.size, 256), 1)
        for first in range(0, len(cells), size):
            each = [
                circuit.posterior(cells[first : first + size] - centres) for circuit in circuits
            ]
            probs, means, variances = (np.array(field, float) for field in zip(*each))
            mean, variance = centres + means.mean(0), variances.mean(0) + means.var(0)
            yield Posterior._make([probs.mean(0), mean, variance])


def _key(random_state: np.random.RandomState) -> jax.Array:
    return jax.random.key(random_state.randint(2**31 - 1))


class CircuitImputer(base.OneToOneFeatureMixin, base.TransformerMixin, _Ensemble):
    """Fills gaps with their expected values, or with draws for multiple imputation.

    A data frame comes back as one, with its dtypes. Observed cells are never changed.

    >>> X = np.linspace(0, 1, 50)[:, None] * [1, 2]
    >>> imputer = CircuitImputer(num_circuits=1, random_state=0).fit(X)
    >>> print(imputer.transform([[0.5, np.nan]]).round(1))
    [[0.5 1. ]]

    Args:
        num_circuits: How many circuits are averaged.
        num_latents: The states of each latent variable; by default, from the number of rows.
        kinds: As in `hidden_chow_liu`.
        sample_posterior: Whether each `transform` returns a new draw, and not the best guesses.
        random_state: Seeds the fits and the draws.

    Attributes:
        circuits_: The fitted circuits.
        columns_: How each column was read. Print it.
        random_state_: The generator of the draws, which moves on with each.
    """

    def __init__(
        self,
        *,
        num_circuits: int = 4,
        num_latents: int | None = None,
        kinds: Kinds = None,
        sample_posterior: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.num_circuits = num_circuits
        self.num_latents = num_latents
        self.kinds = kinds
        self.sample_posterior = sample_posterior
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns from the observed cells.

        Args:
            X: `[rows, V]`, which may have gaps.
            y: Ignored.

        Returns:
            This imputer.

        Raises:
            ValueError: If a setting is out of range, or a column is empty or ambiguous.
        """
        self._fit_circuits(self._learn_columns(X))
        self.random_state_ = check_random_state(self.random_state)
        return self

    def transform(self, X: Any) -> Any:
        """Fills a quantity's gaps with their means, and a category's with their modes.

        Args:
            X: `[rows, V]`, which may have gaps.

        Returns:
            A copy of `X` without gaps. With `sample_posterior`, they hold one joint draw instead.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        if self.sample_posterior:
            return self.draw(X, 1)[0]
        table, guesses = self._match(X), []
        columns, scales = self.columns_, self.columns_.scales or Scale()
        categorical = np.flatnonzero(columns.counts)
        for probs, mean, _ in self._posteriors(table.cells):
            # A limit such as 0.1 is not the same number in float32.
            guess = np.clip(mean, scales.low, scales.high)
            if len(categorical):
                modes = probs[:, categorical].argmax(-1)
                guess[:, categorical] = columns.category_cells[categorical, modes]
            guesses.append(guess)
        return _matching.fill(table, columns, np.concatenate(guesses))

    def posterior(self, X: Any) -> Posterior:
        """Computes each cell's distribution given its row, averaged over the circuits.

        Args:
            X: `[rows, V]`, which may have gaps.

        Returns:
            A `Posterior` as from `Circuit.posterior`, of float64 NumPy arrays.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        blocks = self._posteriors(self._match(X).cells)
        return jax.tree.map(lambda *fields: np.concatenate(fields), *blocks)

    def draw(self, X: Any, num_draws: int = 5) -> list[Any]:
        """Draws the gaps of each row jointly, several times, for multiple imputation.

        Successive copies use different circuits, so they reflect the model's uncertainty too.

        Args:
            X: `[rows, V]`, which may have gaps.
            num_draws: The number of copies.

        Returns:
            A list of `num_draws` copies of `X` without gaps. Each call gives new ones.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        table, rng = self._match(X), self.random_state_
        count, first = checks.check_count("num_draws", num_draws, 1), rng.randint(2**16)
        circuits = (self.circuits_[(first + i) % len(self.circuits_)] for i in range(count))
        cells = table.cells.astype(float)
        draws = (circuit.impute(cells, key=_key(rng)) for circuit in circuits)
        return [_matching.fill(table, self.columns_, drawn) for drawn in draws]


class CircuitClassifier(base.ClassifierMixin, _Ensemble):
    """A classifier that sums out the gaps of a row, in fitting and in predicting.

    Each circuit is a sum over the classes. EM fits it to the features and the class together.
    Gradient steps then raise the likelihood of the class given the features, as in Pronobis,
    Ranganath and Rao, "LibSPN" (2017), for as long as held-out rows gain. That takes 100 rows.

    >>> X, y = np.linspace(0, 1, 50)[:, None] * [1, 2], ["low"] * 25 + ["high"] * 25
    >>> print(CircuitClassifier(num_circuits=1, random_state=0).fit(X, y).predict([[np.nan, 1.8]]))
    ['high']

    Args:
        num_circuits: How many circuits are averaged.
        num_latents: The states of each latent variable for each class; by default, from the rows.
        kinds: As in `hidden_chow_liu`.
        random_state: Seeds the fits.

    Attributes:
        classes_: The labels, in the order of `predict_proba`.
        circuits_: The fitted circuits. Their last variable is the position in `classes_`.
        columns_: How each feature was read.
    """

    def __init__(
        self,
        *,
        num_circuits: int = 4,
        num_latents: int | None = None,
        kinds: Kinds = None,
        random_state: Seed = None,
    ) -> None:
        self.num_circuits = num_circuits
        self.num_latents = num_latents
        self.kinds = kinds
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Learns the classes from the observed cells.

        Args:
            X: `[rows, V]`, which may have gaps.
            y: `[rows]` labels.

        Returns:
            This classifier.

        Raises:
            ValueError: If a setting is out of range, or a column is empty or ambiguous.
                Also if `y` does not hold a label for each row.
        """
        features = self._learn_columns(X).cells
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(features, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        table = Table("X", np.column_stack([features, codes]))
        columns = Columns((*self.columns_, Codes(len(self.classes_))))
        self.circuits_ = [self._fit_one(table, columns, key) for key in self._keys()]
        return self

    def _fit_one(self, table: Table, columns: Columns, key: jax.Array) -> Circuit:
        cells, target = table.cells, len(columns) - 1
        start_key, split_key, em_key, tuning_key = jax.random.split(key, 4)
        circuit = build_tree(table, columns, start_key, self.num_latents, target=target)
        if len(cells) < _LEAST_ROWS_TO_TUNE:
            return fit(circuit, cells, key=em_key, epochs=10, progress=False)[0]
        # One split for both stages: rows that EM had seen would hide the second's overfitting.
        train, held_out = (cells[rows] for rows in _split(cells[:, target], split_key))
        options: Any = {"validation": held_out, "patience": 3, "progress": False}
        most = most_epochs(len(cells))
        epochs = most if most < MOST_EPOCHS else None  # With few rows, `fit` widens the Gaussians.
        circuit, _ = fit(circuit, train, key=em_key, epochs=epochs, shrinkage=_SHRINKAGE, **options)
        options |= {"method": _OPTIMIZER, "target": target, "batch_size": 128}
        return fit(circuit, train, key=tuning_key, epochs=min(most, 10), **options)[0]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Computes each class's probability, given the observed cells of a row.

        Args:
            X: `[rows, V]`, which may have gaps.

        Returns:
            `[rows, classes]`, in the order of `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        features = self._match(X).cells
        cells = np.column_stack([features, np.full(len(features), np.nan)])
        blocks = (block.probs[:, -1, : len(self.classes_)] for block in self._posteriors(cells))
        probs = np.concatenate(list(blocks))
        return probs / probs.sum(1, keepdims=True)  # To float64's precision.

    def predict(self, X: Any) -> np.ndarray:
        """Finds the most probable class of each row.

        Args:
            X: `[rows, V]`, which may have gaps.

        Returns:
            `[rows]` labels from `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _split(codes: np.ndarray, key: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the rows to train on and to hold out: a random eighth of each class."""
    order = generator(key).permutation(len(codes))
    order = order[np.argsort(codes[order], kind="stable")]
    ranks = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    is_held_out = np.zeros(len(codes), bool)
    is_held_out[order] = ranks % max(8, len(codes) // 10_000) == 1
    is_held_out[order[-1]] |= not is_held_out.any()
    return ~is_held_out, is_held_out


class CircuitDensity(base.OutlierMixin, _Ensemble):
    """A density model, which takes the least probable rows as outliers.

    It ignores a column of identifiers, in which a new label is nothing unusual: one in which over
    a quarter of the cells, and over ten, have a label of their own or one too rare to be known.

    >>> X = np.linspace(0, 1, 50)[:, None] * [1, 2]
    >>> print(CircuitDensity(num_circuits=1, random_state=0).fit(X).predict([[0.5, 1], [0.1, 1.9]]))
    [ 1 -1]

    Args:
        num_circuits: How many circuits are averaged.
        num_latents: The states of each latent variable; by default, from the number of rows.
        kinds: As in `hidden_chow_liu`.
        contamination: The share of the training rows that count as outliers, up to 0.5.
        random_state: Seeds the fits.

    Attributes:
        circuits_: The fitted circuits.
        columns_: How each column was read.
        is_ignored_: `[V]`: whether each column holds identifiers.
        offset_: The log-density below which a complete row is an outlier.
        cell_scores_: `[V]`: what a cell of each column usually adds to a row's log-density.
    """

    def __init__(
        self,
        *,
        num_circuits: int = 4,
        num_latents: int | None = None,
        kinds: Kinds = None,
        contamination: float = 0.05,
        random_state: Seed = None,
    ) -> None:
        self.num_circuits = num_circuits
        self.num_latents = num_latents
        self.kinds = kinds
        self.contamination = contamination
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns the density from the observed cells, and sets the threshold for outliers.

        Args:
            X: `[rows, V]`, which may have gaps.
            y: Ignored.

        Returns:
            This estimator.

        Raises:
            ValueError: If a setting is out of range, or a column is empty or ambiguous.
        """
        share = checks.check_number("contamination", self.contamination, 0, 0.5)
        table = self._learn_columns(X)
        self._fit_circuits(table)
        self.is_ignored_ = _identifiers(table.cells, self.columns_)
        self.cell_scores_ = self._cell_scores(table.cells)
        self.offset_ = float(np.quantile(self._completed_scores(table.cells), share))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Computes the log-density of each row's observed cells.

        Args:
            X: `[rows, V]`, which may have gaps.

        Returns:
            `[rows]` log-densities.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        return self._log_probs(self._match(X).cells)

    def score(self, X: Any, y: Any = None) -> float:
        """Scores the model on a table, as for cross-validation.

        Args:
            X: `[rows, V]`, which may have gaps.
            y: Ignored.

        Returns:
            The mean log-density of the rows.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        return float(self.score_samples(X).mean())

    def decision_function(self, X: Any) -> np.ndarray:
        """Measures how usual each row is.

        A gap counts as a usual cell of its column, so that gaps alone make no row an outlier.

        Args:
            X: `[rows, V]`, which may have gaps.

        Returns:
            `[rows]`: the log-density minus `offset_`, which is negative for an outlier.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        return self._completed_scores(self._match(X).cells) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Tells which rows are outliers.

        Args:
            X: `[rows, V]`, which may have gaps.

        Returns:
            `[rows]`: -1 for an outlier, and else 1.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` does not have the columns of the fit.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _log_probs(self, cells: np.ndarray) -> np.ndarray:
        cells = np.where(self.is_ignored_, np.nan, cells)
        each = np.array([circuit.log_prob(cells) for circuit in self.circuits_], float)
        return logsumexp(each, 0) - np.log(len(each))

    def _completed_scores(self, cells: np.ndarray) -> np.ndarray:
        return self._log_probs(cells) + np.isnan(cells) @ self.cell_scores_

    def _cell_scores(self, cells: np.ndarray) -> np.ndarray:
        """Hides cells at random, and regresses the fall in log-density on which were hidden."""
        rng = check_random_state(self.random_state)
        rows = cells[rng.randint(len(cells), size=min(4 * len(cells), _SAMPLED_ROWS))]
        is_hidden = (rng.random(rows.shape) < 0.25) & ~np.isnan(rows)
        falls = self._log_probs(rows) - self._log_probs(np.where(is_hidden, np.nan, rows))
        return np.linalg.lstsq(is_hidden.astype(float), falls)[0]


def _identifiers(cells: np.ndarray, columns: Columns) -> np.ndarray:
    """Returns `[V]`: whether a new row will often have an unknown label (Good and Turing)."""
    result = np.zeros(len(columns), bool)
    for v in np.flatnonzero(columns.counts):
        values, counts = np.unique(cells[~np.isnan(cells[:, v]), v], return_counts=True)
        is_known = np.isin(values, columns.category_cells[v, : columns.counts[v]])
        result[v] = counts[(counts == 1) | ~is_known].sum() > max(counts.sum() / 4, 10)
    return result
