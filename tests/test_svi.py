import numpy as np
import pytest
from helpers import Library, assert_close, draws, no_guide, numpy

from sm_ppl import ScoreMatchingError


def subsampled(lib, parameters):
    def model(x):
        density = lib.gaussian(*parameters())
        with lib.plate("rows", len(x), subsample_size=100) as index:
            lib.sample("x", density, obs=x[index])

    return model


def test_params_from_subsamples_go_on_to_a_score_model(lib, rng):
    x = lib.array(rng.normal(1, 1.5, 1000))
    model = subsampled(lib, lambda: (lib.param("loc", 0), lib.param("scale", 1, "positive")))
    params = lib.svi(model, no_guide, lib.sm.ScoreMatchingLoss(lib.sm.Sliced()), x)
    assert_close(params["loc"], x.mean(), atol=0.05)
    assert_close(params["scale"], x.std(), atol=0.05)
    score = lib.sm.from_model(model, x, params=None if lib.is_pyro else params).score(x[:5])
    assert_close(score, (params["loc"] - x[:5]) / params["scale"] ** 2, rtol=1e-4)


def test_subsampling_scales_the_loss_and_not_the_score(lib):
    x = lib.array(np.tile([2.0, -2.0], 500))
    model = subsampled(lib, lambda: (lib.param("loc", 0), 1.0))
    assert_close(lib.first_loss(model, lib.sm.ScoreMatchingLoss(lib.sm.Exact(None)), x), 1000 * (4 / 2 - 1))


@pytest.mark.parametrize("guide, calibration", [("AutoNormal", "auto"), ("AutoMultivariateNormal", "temperature")])
def test_a_guide_on_subsamples_is_calibrated(lib, rng, guide, calibration):
    x = lib.array(rng.normal(0.5, 3, 400))
    model = subsampled(lib, lambda: (lib.normal("loc", 10), 3.0))
    guide = getattr(lib.guides, guide)(model)
    loss = lib.sm.ScoreMatchingLoss(calibration=calibration, num_particles=2)
    params = lib.svi(model, guide, loss, x, steps=500 if lib.is_pyro else 3000, rate=0.1)
    loc = draws(lib.sm.sample_guide(model, guide, x, params=params, num_samples=250, seed=0), "loc")
    assert loc.mean() == pytest.approx(float(x.mean()), abs=0.08)
    assert loc.std() == pytest.approx(float(x.std()) / 20, rel=0.25)


def steps(lib, model, guide, loss, batches, jit=False):
    if lib.is_pyro:
        lib.host.clear_param_store()
        svi = lib.infer.SVI(model, guide, lib.host.optim.Adam({"lr": 0.01}), loss)
        return [svi.step(batch) for batch in batches]
    import jax

    svi = lib.infer.SVI(model, guide, lib.host.optim.Adam(0.01), loss)
    state, update = svi.init(lib.key(), batches[0]), jax.jit(svi.update) if jit else svi.update
    return [float(update(state, batch)[1]) for batch in batches]


def test_changing_batches_need_full_args(lib, rng):
    def model(x):
        loc = lib.normal("loc", 10)
        with lib.plate("rows", 200, subsample_size=len(x)):
            lib.sample("x", lib.gaussian(loc, 1.0), obs=x)

    def guide(x):
        lib.sample("loc", lib.dist.Delta(lib.param("centre", 0.5)))

    x = lib.array(rng.normal(size=200))
    for each in (model, lambda x: lib.observe(lib.gaussian(lib.normal("loc", 10), 1.0), x)):
        with pytest.raises(ScoreMatchingError, match="full_args"):
            steps(lib, each, guide, lib.sm.ScoreMatchingLoss(), [x[:100], x[100:]])
    loss = steps(lib, model, guide, lib.sm.ScoreMatchingLoss(full_args=(x,)), [x[:50], x[50:100]], jit=True)[0]
    prior = 0.5**2 / 200 + np.log(10 * np.sqrt(2 * np.pi))
    assert_close(loss - prior, 200 * (0.5 - numpy(x).mean()) ** 2 / 2, rtol=1e-3)
    tempered = steps(
        lib, model, guide, lib.sm.ScoreMatchingLoss(lib.sm.Exact(None), calibration=0.5), [x[:50], x[50:100]]
    )
    assert_close(tempered[0] - prior, 0.5 * 4 * ((numpy(x)[:50] - 0.5) ** 2 / 2 - 1).sum(), rtol=1e-4)


def test_traced_arguments_need_full_args_only_for_scales(rng):
    pytest.importorskip("numpyro")
    lib, x = Library("numpyro"), rng.normal(size=100)
    with pytest.raises(ScoreMatchingError, match="full_args"):
        steps(lib, lib.with_params, no_guide, lib.sm.ScoreMatchingLoss(), [x], jit=True)
    loss = steps(lib, lib.with_params, no_guide, lib.sm.ScoreMatchingLoss(lib.sm.Exact(None)), [x], jit=True)
    assert_close(loss[0], (x * x / 2 - 1).sum(), rtol=1e-4)


def test_a_bad_batch_leaves_the_params_alone(rng):
    pytest.importorskip("pyro")
    lib, x = Library("pyro"), rng.normal(size=100)
    svi = lib.infer.SVI(lib.with_params, no_guide, lib.host.optim.Adam({}), lib.sm.ScoreMatchingLoss())
    svi.step(x)
    before = {name: float(value.detach()) for name, value in lib.host.get_param_store().items()}
    with pytest.raises(ScoreMatchingError, match=r"'x'.*row 7"):
        svi.step(np.where(np.arange(100) == 7, np.nan, x))
    assert before == {name: float(value.detach()) for name, value in lib.host.get_param_store().items()}


def test_the_ordinary_elbo_is_refused(lib, rng):
    guide = lib.guides.AutoNormal(lib.with_priors)
    with pytest.raises(ValueError, match="score_matched"):
        lib.svi(lib.with_priors, guide, lib.infer.Trace_ELBO(), lib.array(rng.normal(size=20)), steps=1)


def test_a_compiled_step_has_the_closed_forms_gradient_and_follows_the_models_python_state(rng):
    pytest.importorskip("pyro")
    lib, state, runs = Library("pyro"), {"factor": 1.0}, []

    def model(x):
        runs.append(None)
        t = lib.param("t", [1.0, 2.0, 0.5]) * state["factor"]
        lib.observe(lib.sm.Unnormalized(lambda y: -(t * y**2).sum(-1) / 2, event_shape=3), x)

    loss = lib.sm.ScoreMatchingLoss(lib.sm.Exact(None))
    for step in range(20):
        state["factor"], x = 1.0 if step < 17 else 1.01, rng.normal(size=(4000, 3))
        runs.clear()
        value, t = loss.loss_and_grads(model, no_guide, lib.array(x)), lib.host.param("t").unconstrained()
        precision, squares = state["factor"] * numpy(t), (x * x).sum(0)
        assert_close(value, (precision**2 * squares / 2 - len(x) * precision).sum(), 1e-4, 0.02)
        assert_close(t.grad, state["factor"] * (precision * squares - len(x)), 1e-4, 0.02)
        t.grad = None
        if step == 16:
            assert len(runs) == 1 and "graph: verified" in loss.plan and "Laplacian: proved" in loss.plan
    assert "changes between steps" in loss.plan
