import jax
import pytest

from branchax._base import checks


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_a_legacy_key_becomes_the_same_typed_key(generator):
    with jax.default_prng_impl(generator):
        assert checks.check_key("key", jax.random.PRNGKey(7)) == jax.random.key(7)
