"""Fits whole data and then its shards, under torchrun or on two JAX devices. test_scale.py runs it."""

import sys

import numpy as np
from helpers import Library, assert_close

lib, rng = Library(sys.argv[1]), np.random.default_rng(0)
family = lib.linear(lambda y: [lib.xp.log(y), -y], [1, 1], lib.constraints.positive, declared=True)
cases = [
    (family, rng.gamma(2, size=600_000)),
    (lib.with_params, rng.normal(size=600_000)),
    (family, rng.gamma(2, size=100)),
]
cases = [(model, x.astype(np.float32)) for model, x in cases]
whole = [lib.sm.fit(model, x).summary() for model, x in cases]

if lib.is_pyro:
    lib.xp.distributed.init_process_group("gloo")
    shards = [np.split(x, [len(x) // 3])[lib.xp.distributed.get_rank()] for _, x in cases]
else:
    import jax

    assert jax.device_count() == 2
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    shards = [jax.device_put(x, sharding) for _, x in cases]

for (model, _), shard, expected in zip(cases, shards, whole, strict=True):
    assert_close(lib.sm.fit(model, shard).summary(), expected, 1e-6, 1e-8)
print("equal")
if lib.is_pyro:
    lib.xp.distributed.destroy_process_group()
