"""Which of three densities on the sphere suits the magnetic poles, by leave-one-out cross-validation."""

from functools import partial

import arviz as az
import numpyro
import numpyro.distributions as dist
from poles import unit_vectors

import sm_ppl.numpyro as sm


def model(family, sizes, x):
    parameters = [
        numpyro.sample(name, dist.Normal(0.0, 3.0).expand([size]).to_event(1)) for name, size in sizes.items()
    ]
    with numpyro.plate("specimens", len(x)):
        numpyro.sample("pole", family(*parameters), obs=x)


models = {
    "von Mises-Fisher": partial(model, sm.VonMisesFisher, {"linear": 3}),
    "Bingham": partial(model, sm.Bingham, {"quadratic": 5}),
    "Fisher-Bingham": partial(model, sm.FisherBingham, {"linear": 3, "quadratic": 5}),
}
x, results = unit_vectors(), {}
for name, each in models.items():
    results[name] = sm.add_log_likelihood(each, sm.sample_posterior(each, x, seed=0), x)
print(az.compare(results).to_string())
