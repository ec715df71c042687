import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from branchax import circuits
from branchax.circuits import Categorical, Gaussian, Product, Sum
from tests.circuits.oracle import KEY, table

X = table(0, (2, 3, None), 20, missing=0.2)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
CIRCUIT = circuits.hidden_chow_liu(FRAME, key=KEY, num_latents=2, num_values={"a": 2, "b": 3})
A, B = Categorical(0, [0.5, 0.5]), Categorical(1, [0, 1])


def test_every_kind_of_table_gives_one_answer():
    assert (CIRCUIT.num_values, CIRCUIT.names) == ((2, 3, None), ("a", "b", "c"))
    negative = np.where(np.isnan(X) & [True, True, False], -7, X)
    nullable = FRAME.astype({"a": "boolean", "b": "Int8", "c": "Float64"})
    lists = np.where(np.isnan(X), None, X).tolist()
    masked = np.ma.array(np.nan_to_num(X), mask=np.isnan(X))
    for x in FRAME, nullable, nullable.to_numpy(), negative, lists, masked, jnp.asarray(X):
        np.testing.assert_allclose(CIRCUIT.log_prob(x), CIRCUIT.log_prob(X), 1e-6)
    for row in pd.Series({"a": 1, "b": pd.NA, "c": 0.5}), [jnp.array(1), None, 0.5]:
        assert CIRCUIT.log_prob(row) == CIRCUIT.log_prob([1, -1, 0.5])
    assert CIRCUIT.log_prob(X[:0]).shape == (0,)
    assert CIRCUIT.mpe(X.reshape(4, 5, 3)).shape == (4, 5, 3)


def test_a_bad_cell_under_jit_spoils_its_own_row():
    x = np.array([[0, 1, 0.5], [0, 3, 0.5], [0.5, 1, 0.5], [0, 1, np.inf]])
    assert np.isnan(jax.jit(CIRCUIT.log_prob)(x)).tolist() == [False, True, True, True]
    conditional = jax.jit(lambda x: CIRCUIT.log_prob(x, given=X[0] * np.nan))
    assert np.isnan(conditional(np.array([-0.5, 1, 0.5])))
    filled = jax.jit(circuits.from_graph(Product([A, B])).mpe)(np.array([[1, -1], [2, -1]]))
    assert filled.tolist() == [[1, 1], [-1, -1]]


def fit(data=X, **options):
    return circuits.fit(CIRCUIT, data, key=KEY, **options)


def learn(data, **options):
    return circuits.hidden_chow_liu(data, key=KEY, **options)


def test_kinds_can_be_given_for_some_columns():
    assert learn(FRAME, num_values={"a": None, 1: 5}).num_values == (None, 5, None)
    assert learn(FRAME, num_values=pd.Series({"b": 5, "a": 4})).num_values == (4, 5, None)
    assert learn(pd.DataFrame(X, columns=[1, 2, 3]), num_values={1: 5}).num_values == (5, 3, None)
    assert learn(X[:, :2], num_values=jnp.array(4)).num_values == (4, 4)


def scaled(factors):
    return jax.tree.map(lambda weights: np.multiply.outer(factors, weights), CIRCUIT)


def edited(children):
    node = Sum([A, A], name="s")
    node.children = children(node)
    return circuits.from_graph(node)


def cycle():
    inner = Product([A])
    inner.children = [outer := Product([inner])]
    return circuits.from_graph(Product([outer]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CIRCUIT.log_prob(X[:, :2]), r"x must have 3 columns.*\[20, 2\]"),
        (lambda: CIRCUIT.mpe([[0, 0, 0], [0, 3, 0]]), r"x\[1, 1\] is 3, but column 'b' .* 0 to 2"),
        (lambda: CIRCUIT.mpe([0, 2**32, 0]), r"x\[1\] is 4294967296"),
        (lambda: CIRCUIT.log_prob(X, given=[0.5, 0, 0]), r"given\[0\] is 0.5"),
        (lambda: CIRCUIT.log_prob(X, given=X[:3]), "given must be one row"),
        (lambda: CIRCUIT.posterior([0, 0, 1e300]), "column 'c' takes finite"),
        (lambda: CIRCUIT.log_prob(FRAME.assign(d=1)), "column 'd', which the circuit does not"),
        (lambda: CIRCUIT.log_prob(FRAME.set_axis(["0", "1", "2"], axis=1)), "column '0', which"),
        (lambda: CIRCUIT.log_prob(FRAME[["a", "a"]]), "two columns with one name"),
        (lambda: CIRCUIT.log_prob(FRAME.assign(b="text")), "column 'b' must hold numbers"),
        (lambda: CIRCUIT.log_prob({"a": jnp.ones(2)}), "got a dict"),
        (lambda: learn(FRAME.assign(c=[1.5, "?"] * 10)), "'c' of data must hold only.*'\\?'"),
        (lambda: learn(FRAME.assign(c=[f"{n},5" for n in range(20)])), "looks like numbers"),
        (lambda: learn(FRAME.assign(c=["-", *map(str, range(19))])), "holds '-'. Convert"),
        (lambda: learn(FRAME.assign(c=["male", "Male "] * 10)), "both 'Male ' and 'male'"),
        (lambda: learn(FRAME.assign(c=np.nan)), "'c' of data has no finite value"),
        (lambda: learn(FRAME.assign(c=[-1, 0, 1, 1] * 5)), "holds -1 beside the categories"),
        (lambda: learn(FRAME).log_prob([-1, 0, 0.5]), "as a gap or as a value"),
        (lambda: learn(FRAME, kinds={"c": "whole"}), "declared whole, but holds"),
        (lambda: learn(FRAME, kinds={"c": (0, 1)}), "outside its range"),
        (lambda: learn(FRAME, kinds={"c": "count"}), "must be one of 'category'"),
        (lambda: learn(FRAME, kinds={"a": "real"}, num_values={"a": 2}), "in both"),
        (lambda: circuits.mixture([CIRCUIT, learn(FRAME[1:])]), r"kinds=components\[0\]"),
        (lambda: fit(target="a"), "target needs an optimiser"),
        (lambda: circuits.MultivariateGaussian([0, 1], [0, 0], np.ones((2, 2))), "definite"),
        (lambda: circuits.fit(scaled(np.nan), X, key=KEY), "circuit has a weight that is NaN"),
        (lambda: circuits.mixture([scaled([1, 1])]), r"components\[0\] is several circuits"),
        (lambda: jax.jit(circuits.to_graph)(CIRCUIT), "circuit is read on the host"),
        (lambda: jax.jit(lambda: learn(X))(), "key is read on the host"),
        (lambda: edited(lambda _: [A, A, A]), r"weights of Sum 's' must have shape \[3\]"),
        (lambda: edited(lambda node: [A, node]), "Sum 's' is its own descendant"),
        (cycle, r"Product at root.children\[0\].children\[0\] is its own descendant"),
        (lambda: Categorical(0, ["a"], name="n"), "probs of Categorical 'n' must be a list"),
        (lambda: CIRCUIT.sample(2, key=0), "key must be one PRNG key"),
        (lambda: fit(X[:0]), "data is empty"),
        (lambda: fit(validation=X[:, 1:]), "validation must have 3 columns"),
        (lambda: fit(method="adam"), "method must be one of"),
        (lambda: fit(method=optax.adam), "such as optax.adam"),
        (lambda: fit(method=optax.adam(1), smoothing=1), "smoothing is for EM"),
        (lambda: fit(smoothing=-1), "smoothing must be"),
        (lambda: learn(pd.DataFrame()), "data is empty"),
        (lambda: learn([[0, 1], [1]]), "same number of cells"),
        (lambda: learn(X, num_values=[2, 2, None]), "column 1 takes whole numbers from 0 to 1"),
        (lambda: learn(FRAME, num_values={"d": 2}), "'d', which is not a column"),
        (lambda: circuits.rat_spn(key=KEY), "Pass data, or num_values"),
        (lambda: circuits.dense_regions(key=KEY, num_values=[2] * 30, num_subsets=30), "weights"),
        (lambda: circuits.mixture([CIRCUIT, circuits.from_graph(A)]), "same columns"),
        (
            lambda: circuits.from_graph(Sum([A, B], name="top")),
            "Sum 'top' is not smooth: variable 0",
        ),
        (
            lambda: circuits.from_graph(Product([B, Product([A, A])])),
            r"Product at root.children\[1\] is not decomposable: variable 0",
        ),
        (lambda: circuits.from_graph(Sum([A, Gaussian(0)])), "makes variable 0 Gaussian"),
        (lambda: circuits.from_graph(B), "Variable 0 has no leaf"),
        (lambda: Sum([A, A], [1, 1], name="s"), "weights of Sum 's' must be at least 0 and sum"),
        (lambda: Product([A, 1]), "Child 1 of a Product"),
        (lambda: Gaussian(0, std=0), "must be positive"),
        (
            lambda: circuits.fit(circuits.from_graph(Product([A, B])), [[0, 1], [0, 0]], key=KEY),
            r"data\[1\] is impossible",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_columns_are_matched_by_name():
    expected = CIRCUIT.log_prob(X)
    for x in FRAME[["c", "a", "b"]], pd.DataFrame(X):
        np.testing.assert_array_equal(CIRCUIT.log_prob(x), expected)
    assert CIRCUIT.log_prob(FRAME.iloc[0][::-1]) == expected[0]
    np.testing.assert_array_equal(
        CIRCUIT.log_prob(FRAME[["c"]]), CIRCUIT.log_prob(X * [np.nan, np.nan, 1])
    )
    unnamed = learn(X, num_latents=2, num_values=[2, 3, None])
    np.testing.assert_array_equal(unnamed.log_prob(pd.DataFrame(X)[[1, 0, 2]]), expected)
    with pytest.raises(ValueError, match="column 'a', which"):
        learn(FRAME.set_axis(["0", "1", "2"], axis=1)).log_prob(FRAME)
