"""One way to write a model for either host, and comparisons that allow for Monte Carlo error."""

from importlib import import_module

import numpy as np
from scipy import optimize, special


class Library:
    def __init__(self, name):
        self.name, self.is_pyro = name, name == "pyro"
        self.sm, self.host = import_module(f"sm_ppl.{name}"), import_module(name)
        self.dist, self.infer = import_module(f"{name}.distributions"), import_module(f"{name}.infer")
        self.guides = import_module(f"{name}.infer.autoguide")
        self.handlers = import_module("pyro.poutine" if self.is_pyro else "numpyro.handlers")
        self.xp = import_module("torch" if self.is_pyro else "jax.numpy")
        self.lgamma = self.xp.lgamma if self.is_pyro else import_module("jax.lax").lgamma
        self.constraints = self.dist.constraints
        self.sample, self.plate, self.factor = self.host.sample, self.host.plate, self.host.factor
        if self.is_pyro:
            self.host.clear_param_store()
            self.host.set_rng_seed(0)

    def array(self, values):
        """In the precision that is the host's default at the time."""
        values = np.array(values, dtype=float)
        return self.xp.tensor(values.tolist()) if self.is_pyro else self.xp.asarray(values)

    def param(self, name, start, constraint="real"):
        return self.host.param(name, self.array(start), constraint=getattr(self.constraints, constraint))

    def normal(self, name, scale, size=None, loc=0.0):
        prior = self.dist.Normal(float(loc), float(scale))
        return self.sample(name, prior if size is None else prior.expand([size]).to_event(1))

    def observe(self, density, x, name="x"):
        with self.plate("rows", len(x)):
            return self.sample(name, density, obs=x)

    def gaussian(self, loc, scale):
        return self.sm.Unnormalized(lambda y: -0.5 * ((y - loc) / scale) ** 2)

    def with_params(self, x):
        self.observe(self.gaussian(self.param("loc", 0), self.param("scale", 1, "positive")), x)

    def with_priors(self, x):
        scale = self.sample("scale", self.dist.LogNormal(0.0, 2.0))
        self.observe(self.gaussian(self.normal("loc", 10), scale), x)

    def linear(self, statistics, start, support=None, prior=None, declared=False):
        """The model log q(y) = statistics(y) @ t, where t is a param or has a Normal(0, prior) prior."""

        def model(x):
            t = self.param("t", start) if prior is None else self.normal("t", prior, len(start))
            options = {"support": support, "event_shape": tuple(x.shape[1:])}
            if declared:
                density = self.sm.ExponentialFamily(lambda y: self.xp.stack(statistics(y), -1), t, **options)
            else:
                density = self.sm.Unnormalized(lambda y: self.xp.stack(statistics(y), -1) @ t, **options)
            self.observe(density, x)

        return model

    def potential(self, function, example, **options):
        return self.sm.from_potential(function, example=self.array(example), **options)

    def svi(self, model, guide, loss, *args, steps=400, rate=0.05):
        """Train with a step size that decays a hundredfold, and return the params."""
        if self.is_pyro:
            optimizer = self.host.optim.ClippedAdam({"lr": rate, "lrd": 0.01 ** (1 / steps), "clip_norm": 1e9})
            svi = self.infer.SVI(model, guide, optimizer, loss)
            for _ in range(steps):
                svi.step(*args)
            return dict(self.host.get_param_store().items())
        svi = self.infer.SVI(model, guide, self.host.optim.Adam(lambda i: rate * 0.01 ** (i / steps)), loss)
        return svi.run(self.key(), steps, *args, progress_bar=False).params

    def first_loss(self, model, loss, *args):
        if self.is_pyro:
            return self.infer.SVI(model, no_guide, self.host.optim.Adam({}), loss).evaluate_loss(*args)
        svi = self.infer.SVI(model, no_guide, self.host.optim.Adam(0.1), loss)
        return float(svi.evaluate(svi.init(self.key(), *args), *args))

    def nuts(self, model, *args, draws=300):
        """The host's own NUTS."""
        if self.is_pyro:
            mcmc = self.infer.MCMC(self.infer.NUTS(model), draws, warmup_steps=100, disable_progbar=True)
            mcmc.run(*args)
        else:
            mcmc = self.infer.MCMC(self.infer.NUTS(model), num_samples=draws, num_warmup=200, progress_bar=False)
            mcmc.run(self.key(), *args)
        return {name: numpy(values) for name, values in mcmc.get_samples().items()}

    def key(self):
        return import_module("jax.random").key(0)


def no_guide(*args):
    pass


def numpy(value):
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def draws(idata, name, group="posterior"):
    values = np.asarray(idata[group][name])
    return values.reshape(-1, *values.shape[2:])


def assert_close(actual, expected, rtol=1e-6, atol=0.0):
    np.testing.assert_allclose(numpy(actual), numpy(expected), rtol=rtol, atol=atol)


def assert_mean(values, expected, slack=0.0):
    """The mean of draws of shape (chains, draws, ...) is within 4.5 standard errors, from batch means."""
    values = np.asarray(values, dtype=float)
    batches = values.reshape(40, -1, *values.shape[2:]).mean(1)
    error = batches.std(0, ddof=1) / np.sqrt(40)
    assert np.all(np.abs(batches.mean(0) - expected) <= 4.5 * error + slack), (
        batches.mean(0),
        expected,
        error,
    )


def assert_moments(values, mean, sd, slack=0.0):
    """`slack` is the allowance, in standard deviations, for a truth that is only approximate."""
    z = (np.asarray(values) - mean) / sd
    assert_mean(z, 0.0, slack)
    assert_mean(z**2, 1.0, 2 * slack)


def assert_recovers(fit, truth, largest_stderr, name="t"):
    estimate, stderr = numpy(fit.params[name]), numpy(fit.stderr[name])
    assert np.all(stderr <= largest_stderr), stderr
    assert np.all(np.abs(estimate - truth) <= 4 * stderr + 1e-9), (estimate, stderr, truth)


def grid_draws(rng, grid, log_density, n):
    p = np.exp(log_density - log_density.max())
    return grid[rng.choice(len(grid), n, p=p / p.sum())]


def maximum(log_likelihood, start):
    """The peak of the sum of ``log_likelihood(t)``, which has a value for each row, and its sandwich errors."""

    def loss(t):
        return -np.nan_to_num(log_likelihood(t).sum(), nan=-1e100)

    with np.errstate(all="ignore"):
        t = optimize.minimize(loss, np.array(start, float), method="BFGS", jac="3-point").x
    steps = 1e-4 * np.eye(len(t))

    def gradients(t):
        return np.stack([log_likelihood(t + step) - log_likelihood(t - step) for step in steps], 1) / 2e-4

    bread = np.linalg.inv([(gradients(t - step) - gradients(t + step)).sum(0) / 2e-4 for step in steps])
    return t, np.linalg.norm(gradients(t) @ bread, axis=0)


def assert_peak(fit, answer, within=0.02, errors=0.1, name="t"):
    """The estimate is `within` standard errors of the `maximum`, and its errors are within a share `errors`."""
    assert_close((numpy(fit.params[name]) - answer[0]) / answer[1], 0, atol=within)
    assert_close(fit.stderr[name], answer[1], errors)


def grid_moments(log_density, *axes):
    """The means and standard deviations of a density on a grid."""
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    shares = special.softmax([log_density(*point) for point in points])
    return shares @ points, np.sqrt(shares @ (points - shares @ points) ** 2)
