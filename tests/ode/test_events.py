"""Events, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from branchax import ode
from tests.support import assert_close

TIGHT = {"rtol": 1e-9, "atol": 1e-9, "method": "tsit5"}
SENSITIVITIES = ["forward", "adjoint"]


def drop(p, end=3.0, **options):
    height, gravity, restitution = p
    bounce = ode.Event(lambda t, y, _: y[0], lambda t, y, _: [y[0], -restitution * y[1]])
    return ode.solve(
        lambda t, y, _: [y[1], -gravity],
        jnp.stack([height, 0]),
        [0, end],
        events=[bounce],
        **options,
    )


def three_bounces(p):
    """Returns their times, the speeds of impact, and the state at time 3."""
    height, gravity, restitution = p
    speeds = jnp.sqrt(2 * gravity * height) * restitution ** jnp.arange(3)
    ts = (2 * jnp.cumsum(speeds) - speeds[0]) / gravity
    up, since = restitution * speeds[-1], 3 - ts[-1]
    return ts, -speeds, jnp.stack([up * since - gravity * since**2 / 2, up - gravity * since])


def as_bounces(solution):
    return solution.events.ts[:3], solution.events.ys[:3, 1], solution.ys[-1]


@pytest.mark.parametrize("sensitivity", SENSITIVITIES)
def test_balls_bounce_each_at_its_own_times_on_two_devices(sensitivity):
    def jacobians(fun):
        lanes = jax.vmap(lambda p: (fun(p), jax.grad(lambda p: sum(x @ x for x in fun(p)))(p)))
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        sharded = jax.shard_map(lanes, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        return jax.jit(sharded)(jnp.array([[2, 9.8, 0.8], [1.5, 9, 0.9]] * 2))

    ours = jacobians(lambda p: as_bounces(drop(p, sensitivity=sensitivity, **TIGHT)))
    assert_close(ours, jacobians(three_bounces), 1e-7)


def test_second_derivatives_of_an_event():
    def hessian(fun):
        return jax.jit(jax.hessian(lambda p: sum(x.sum() for x in fun(p))))(
            jnp.array([2, 9.8, 0.8])
        )

    assert_close(hessian(lambda p: as_bounces(drop(p, **TIGHT))), hessian(three_bounces), 1e-7)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.optimised
def test_endless_bouncing_ends_with_a_status(x64):
    with jax.enable_x64(x64):
        restitutions = jnp.array([0, 1e-3, 0.3, 0.8, 1])
        solution = jax.vmap(lambda e: drop((1.0, 9.8, e), 500.0, max_events=300))(restitutions)
    assert solution.status.tolist() == [ode.Status.CHATTER] * 4 + [ode.Status.MAX_EVENTS]
    assert np.isnan(solution.ys[:, -1]).all()
    rest = np.sqrt(2 / 9.8) * (1 + restitutions[:4]) / (1 - restitutions[:4])
    np.testing.assert_allclose(np.nanmax(solution.events.ts[:4], axis=1), rest, 2e-3)


@pytest.mark.parametrize("sensitivity", SENSITIVITIES)
def test_a_dose_triggered_by_a_level_sets_off_a_stop(sensitivity):
    """A top-up that grows each time, until it jumps over a limit. Another event only watches."""

    def ours(p):
        rate, low, limit = p
        events = [
            ode.Event(lambda t, y, _: y[0] - low, lambda t, y, _: y + jnp.stack([y[1], 2]), -1),
            ode.Event(lambda t, y, _: y[0] - limit, direction=1, terminal=True),
            ode.Event(lambda t, y, _: y[0] - 1.5 * low, direction=-1),
        ]
        options = {"events": events, "max_events": 5, "sensitivity": sensitivity, **TIGHT}
        solution = ode.solve(
            lambda t, y, _: [-rate * y[0], 0], jnp.array([2.0, 3]), [0, 1, 9], **options
        )
        return jnp.append(solution.events.ts, solution.events.ys[4, 0]), solution

    def exact(p):
        rate, low, _ = p
        first = jnp.log(2 / low) / rate
        second, early = first + jnp.log(1 + 3 / low) / rate, jnp.log(1.5) / rate
        return jnp.stack([first - early, first, second - early, second, second, low + 5])

    p = jnp.array([0.5, 1, 5.5])
    jacobian, solution = jax.jit(jax.jacrev(ours, has_aux=True))(p)
    assert (solution.status, solution.ok) == (ode.Status.STOPPED, True)
    assert solution.events.index.tolist() == [2, 0, 2, 0, 1]
    np.testing.assert_allclose(solution.ys[:, 0], [2, 2 * np.exp(-0.5), np.nan], 1e-7)
    assert_close((solution.events.ts, jacobian), (exact(p)[:5], jax.jacfwd(exact)(p)), 1e-6)


def test_events_at_one_moment_all_fire():
    """A ball that flies into a corner, with a counter on one wall. It starts on a third."""

    def wall(axis):
        return ode.Event(lambda t, y, _: y[axis] - 1, lambda t, y, _: y.at[2 + axis].multiply(-1))

    events = [wall(0), wall(1), ode.Event(wall(0).condition, direction=1)]
    events.append(ode.Event(lambda t, y, _: y[0], terminal=True))
    y0 = jnp.array([0.0, 0, 1, 1])
    fired = ode.solve(lambda t, y, _: [*y[2:], 0, 0], y0, [0, 5], events=events).events
    assert [*sorted(fired.index[:3].tolist()), *fired.index[3:5].tolist()] == [0, 1, 2, 3, -1]
    np.testing.assert_allclose(fired.ts[:5], [1, 1, 1, 2, np.nan])


def test_brief_excursions_are_seen_backward_in_time_too():
    def times(end):
        peak = ode.Event(lambda t, y, _: y[1] - 0.9999)
        options = {"events": peak, "max_events": 5, **TIGHT}
        return ode.solve(lambda t, y, _: [-y[1], y[0]], jnp.array([1.0, 0]), [0, end], **options)

    solution, width = jax.vmap(times)(jnp.array([9.0, -9])), np.arccos(0.9999)
    assert solution.events.count.tolist() == [4, 2]
    peaks = np.pi / 2 + np.array([[0, 0, 2, 2, np.nan], [-2, -2, *[np.nan] * 3]]) * np.pi
    edges = width * np.array([[-1, 1, -1, 1, 0], [1, -1, 0, 0, 0]])
    np.testing.assert_allclose(solution.events.ts, peaks + edges, 1e-6)
