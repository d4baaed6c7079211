"""NumPyro's models as pure functions."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from sm_ppl.backends import Array, Function, Nuts
from sm_ppl.backends.jax import Jax
from sm_ppl.backends.jax_disk import disk_cache
from sm_ppl.backends.jax_nuts import run_nuts
from sm_ppl.backends.jax_trees import named_leaves
from sm_ppl.backends.threads import exclusive
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.numpyro.distributions import Unnormalized
from sm_ppl.numpyro.learned import Learned
from sm_ppl.tracing.distributions import leaves
from sm_ppl.tracing.host import Choose, Host
from sm_ppl.tracing.site import Plate, Site


class NumPyro(Host):
    library = numpyro
    unnormalized = Unnormalized
    learned = Learned

    @contextmanager
    def unvalidated(self) -> Iterator[None]:
        with exclusive(), numpyro.validation_enabled(False):
            yield

    @contextmanager
    def isolated(self) -> Iterator[None]:
        # The checks run the model operation by operation, and JAX compiles each of those too.
        with disk_cache(), super().isolated():
            yield

    def run(self, call: Callable[[], Any], choose: Choose, trees: dict[str, Any], seed: Any = 0) -> dict[str, Site]:
        # A Python integer would become an int64, which a caller's float32 program warns of when it is compiled.
        recorder, seed = _Recorder(choose, trees), np.array(seed, np.int32) if isinstance(seed, int) else seed
        with exclusive(), handlers.block(), handlers.seed(rng_seed=seed), recorder:
            call()
        return recorder.sites

    def flatten(self, values: Mapping[str, Any]) -> dict[str, Array]:
        return {name: leaf for key, value in values.items() for name, leaf in _leaves(key, value).items()}

    def hidden(self) -> AbstractContextManager[Any]:
        return handlers.block()

    def intercept(
        self, call: Callable[[], Any], hide: Collection[str], held: Mapping[str, Array], trees: dict[str, Any]
    ) -> tuple[dict[str, Array], dict[str, Site]]:
        interceptor = _Interceptor(hide, held)
        with interceptor:
            call()
        return self.flatten(interceptor.values), interceptor.sites

    def normal(self, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(numpyro.prng_key(), shape)

    def transform(self, site: Site) -> Any:
        return numpyro.distributions.biject_to(site.constraint)

    def stored_params(self, trees: dict[str, Any]) -> Mapping[str, Array]:
        return {}

    def draw(self, site: Site, seed: Any) -> Array:
        batch = site.value.shape[: site.value.ndim - len(site.event_shape)]
        return site.permitting(site.distribution.expand(batch).sample, seed)

    def map_random(self, function: Function, count: int, seed: int, *args: Any) -> Any:
        keys = jax.random.split(jax.random.key(seed), count)
        return self.backend.compile(lambda *all: jax.lax.map(lambda each: function(*each), all))(keys, *args)

    def nuts(
        self, log_density: Function, start: np.ndarray, settings: Nuts, record: Function
    ) -> tuple[dict[str, np.ndarray], str]:
        eager = self.backend.engine == "eager"
        return run_nuts(jax.value_and_grad(log_density), start, settings, record, eager), "eager" if eager else "jit"


HOST = NumPyro(Jax())


class _Recorder(Messenger):
    """Chooses and records each site's value."""

    def __init__(self, choose: Choose, trees: dict[str, Any]) -> None:
        super().__init__()
        self.choose, self.trees = choose, trees
        self.sites: dict[str, Site] = {}

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "control_flow":
            raise ScoreMatchingError("sites inside scan or cond cannot be read. Vectorize them in a plate.")
        if msg["type"] not in ("param", "sample", "plate", "deterministic"):
            return
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self.sites:
            raise ScoreMatchingError(f"two sites are named '{msg['name']}'. Give each its own name.")
        site = _site(msg)
        if site.kind == "param" and (site.value is None or _is_tree(site.value)):
            msg["value"] = self._tree(site)
            return
        self.sites[site.name] = site
        value = None if site.kind in ("factor", "deterministic") else self.choose(site)
        if site.kind == "plate":
            # Concrete even under jit, so that it can index NumPy data.
            with jax.core.eval_context():
                value = jax.device_put(np.arange(site.size)) if value is None else value
            msg["args"] = (site.size, None)
        msg["value"] = site.value if value is None else value

    def _tree(self, site: Site) -> Any:
        # flax_module asks for its param without a value first, and does not read it again once it has set it.
        tree = self.trees.get(site.name) if site.value is None else self.trees.setdefault(site.name, site.value)
        if tree is None:
            return None
        leaves = []
        for name, start in _leaves(site.name, tree).items():
            leaf = self.sites[name] = replace(site, name=name, value=start, in_module=True)
            leaf.value = start if (value := self.choose(leaf)) is None else value
            leaves.append(leaf.value)
        return jax.tree.unflatten(jax.tree.structure(tree), leaves)

    def postprocess_message(self, msg: Any) -> None:
        if msg.get("name") in self.sites:
            self.sites[msg["name"]].value = msg["value"]


def _evaluate(function: Function, *args: Any) -> Any:
    with _NoParams():
        return function(*args)


class _NoParams(Messenger):
    def process_message(self, msg: Any) -> None:
        if msg["type"] == "param":
            raise ScoreMatchingError(
                f"param '{msg['name']}' is declared inside log_density, where SVI cannot see it. Declare it before."
            )


def _is_tree(value: Any) -> bool:
    leaves = [] if hasattr(value, "shape") else jax.tree.leaves(value)
    return bool(leaves) and all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)


def _leaves(name: str, value: Any) -> dict[str, Array]:
    if not _is_tree(value):
        return {} if value is None else {name: value}
    return {f"{name}.{path}": leaf for path, leaf in named_leaves(value).items()}


def _site(msg: Any) -> Site:
    name, value = msg["name"], msg["value"]
    plates = tuple(Plate(frame.name, frame.dim, frame.size) for frame in msg["cond_indep_stack"])
    if msg["type"] == "plate":
        size, batch_size = msg["args"]
        return Site(name, "plate", value, size=size, batch_size=batch_size or size)
    if msg["type"] == "deterministic":
        return Site(name, "deterministic", value, plates=plates)
    if msg["type"] == "param":
        constraint = msg["kwargs"].get("constraint", numpyro.distributions.constraints.real)
        value = msg["fn"](*msg["args"], **msg["kwargs"]) if value is None else value
        return Site(name, "param", value, constraint=constraint, plates=plates)
    scale = 1.0 if msg["scale"] is None else msg["scale"]
    site = Site(
        name,
        "observed" if msg["is_observed"] else "latent",
        value,
        msg["fn"],
        plates=plates,
        scale=scale,
        evaluate=_evaluate,
    )
    if isinstance(site.base, numpyro.distributions.Unit):
        site.kind = "factor"
    return site


class _Interceptor(Messenger):
    def __init__(self, hide: Collection[str], held: Mapping[str, Array]) -> None:
        super().__init__()
        self.hide, self.held = hide, held
        self.values: dict[str, Array] = {}
        self.sites: dict[str, Site] = {}

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and (msg["name"] in self.hide or leaves(msg["fn"])):
            self.sites[msg["name"]] = _site(msg)
        if msg.get("name") in self.held:
            msg["value"] = self.held[msg["name"]]
        if msg.get("name") in self.held or msg.get("name") in self.hide:
            msg["stop"] = True
        elif msg["type"] == "sample" and leaves(msg["fn"]):
            msg["fn"] = msg["fn"].mask(False)

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] in ("param", "plate", "sample"):
            self.values[msg["name"]] = msg["value"]
        if msg["type"] == "sample" and msg["name"] in self.sites:
            self.sites[msg["name"]].value = msg["value"]
