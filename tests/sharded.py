"""Fits whole data and then its shards, under torchrun or on two JAX devices. test_long_data.py runs it."""

import sys

import numpy as np
import pandas as pd
from helpers import Library, assert_close

import sm_ppl.data.batches as batches

batches.LONG_ROWS, batches.LONG_NUMBERS, batches.BATCH_ROWS = 1000, 0, 800
lib, rng = Library(sys.argv[1]), np.random.default_rng(0)
family = lib.linear(lambda y: [lib.xp.log(y), -y], [1, 1], lib.constraints.positive, declared=True)
cases = [
    (family, rng.gamma(2, size=6000).astype(np.float32), None),
    (lib.with_params, rng.normal(size=6000).astype(np.float32), rng.integers(20, size=6000)),
    (family, rng.gamma(2, size=100).astype(np.float32), None),
]
whole = [lib.sm.fit(model, x, clusters=labels).summary() for model, x, labels in cases]

if lib.is_pyro:
    lib.xp.distributed.init_process_group("gloo")

    def own(a):
        return a if a is None else np.split(a, [len(a) // 3])[lib.xp.distributed.get_rank()]

    shards = [(own(x), own(labels)) for _, x, labels in cases]
else:
    import jax

    assert jax.device_count() == 2
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    shards = [(jax.device_put(x, sharding), labels) for _, x, labels in cases]

for (model, *_), (x, labels), expected in zip(cases, shards, whole, strict=True):
    fit = lib.sm.fit(model, x, clusters=labels)
    assert "dropped" not in fit.plan, fit.plan
    assert_close(fit.summary(), expected, 1e-6, 1e-8)
if lib.is_pyro:
    copies = pd.DataFrame({"x": rng.normal(size=100), "flag": True, "name": "a"})
    assert "100 rows" in lib.sm.fit(lambda table: lib.with_params(lib.array(table["x"])), copies).description
    lib.xp.distributed.destroy_process_group()
print("equal")
