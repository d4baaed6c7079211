"""Pyro's models as pure functions."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from threadpoolctl import ThreadpoolController
from torch.utils._pytree import tree_map

from sm_ppl.backends import Array, Function, Nuts
from sm_ppl.backends.threads import exclusive
from sm_ppl.backends.torch import Torch
from sm_ppl.backends.torch_devices import seeded
from sm_ppl.backends.torch_dtypes import Promote
from sm_ppl.backends.torch_loops import stack
from sm_ppl.densities.unnormalized import permitted
from sm_ppl.families.base import Family
from sm_ppl.pyro.distributions import Unnormalized
from sm_ppl.pyro.learned import Learned
from sm_ppl.pyro.nuts import run_nuts
from sm_ppl.tracing.distributions import leaves
from sm_ppl.tracing.host import Choose, Host
from sm_ppl.tracing.site import Plate, Site

_LATE = "late params"
_LOCAL = "params that modules keep to themselves"
_NUMPYS_BLAS = ThreadpoolController().select(prefix="libscipy_openblas")
"""Its idle threads spin, as do torch's, so that two pools slow each other by more than a second one gains."""

_subsample = SubsampleMessenger._subsample


class Pyro(Host):
    library = pyro
    unnormalized = Unnormalized
    learned = Learned

    @contextmanager
    def unvalidated(self) -> Iterator[None]:
        # Pyro's switch also sets torch's, but restores it from its own. A prior that was expanded outside the model
        # has its own flag, so the check itself is replaced too.
        unchecked = {"_validate_args": False, "_validate_sample": lambda *_: None}
        with exclusive(), _replaced(torch.distributions.Distribution, unchecked), pyro.validation_enabled(False):
            yield

    @contextmanager
    def isolated(self) -> Iterator[None]:
        # A PyroModule writes to the store without a param statement. The store's own `scope` would strip the
        # user's params of their `unconstrained`.
        store = pyro.get_param_store()
        with (
            super().isolated(),
            seeded(0),
            _replaced(store, {name: copy(part) for name, part in vars(store).items()}),
            _NUMPYS_BLAS.limit(limits=1),
        ):
            yield

    def run(self, call: Callable[[], Any], choose: Choose, trees: dict[str, Any], seed: Any = 0) -> dict[str, Site]:
        recorder = _Recorder(choose)
        # No handler can lift a plate's subsample_size, which is checked after they have run.
        with exclusive(), _replaced(SubsampleMessenger, {"_subsample": recorder.subsample}), recorder:
            with Promote(recorder.weights):
                call()
            if _LATE not in trees:
                trees[_LATE] = recorder.find_late_params()
            _declare(trees[_LATE])
        trees.setdefault(_LOCAL, recorder.local)
        return recorder.sites

    def hidden(self) -> AbstractContextManager[Any]:
        return pyro.poutine.block()

    def intercept(
        self, call: Callable[[], Any], hide: Collection[str], held: Mapping[str, Array], trees: dict[str, Any]
    ) -> tuple[dict[str, Array], dict[str, Site]]:
        with _Interceptor(hide, held) as interceptor:
            self.backend.evaluate(call)
            _declare(trees.get(_LATE, []))
        return interceptor.values, interceptor.sites

    def normal(self, shape: tuple[int, ...]) -> Array:
        return torch.randn(shape)

    def transform(self, site: Site) -> Any:
        # As in Pyro itself: a param needs no Jacobian, so more constraints are open to it.
        return (torch.distributions.transform_to if site.kind == "param" else torch.distributions.biject_to)(
            site.constraint
        )

    def stored_params(self, trees: dict[str, Any]) -> Mapping[str, Array]:
        stored = dict(pyro.get_param_store().items()) | trees.get(_LOCAL, {})
        return {name: value.detach() for name, value in stored.items()}

    def draw(self, site: Site, seed: Any) -> Array:
        batch = site.value.shape[: site.value.ndim - len(site.event_shape)]
        return site.permitting(lambda: site.distribution.expand(batch).sample())

    def map_random(self, function: Function, count: int, seed: int, *args: Any) -> Any:
        with seeded(seed), torch.no_grad():
            return stack([function(None, *tree_map(lambda x, i=i: x[i], args)) for i in range(count)])

    def nuts(
        self, log_density: Function, start: np.ndarray, settings: Nuts, record: Function
    ) -> tuple[dict[str, np.ndarray], str]:
        return run_nuts(self.backend, log_density, start, settings, record)


HOST = Pyro(Torch())


@contextmanager
def _replaced(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


class _Recorder(Messenger):
    """Chooses and records each site's value, and keeps the site from all outer handlers."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self.choose = choose
        self.sites: dict[str, Site] = {}
        self.weights: dict[int, Array] = {}
        self.local: dict[str, Array] = {}
        self.batch_sizes: dict[str, int] = {}

    def evaluate(self, function: Function, *args: Any) -> Any:
        with Promote(self.weights), _Replay({name: site.value for name, site in self.sites.items()}):
            return function(*args)

    def find_late_params(self) -> list[Site]:
        """The params that are declared only once a log density is called, as a PyroModule's are."""
        late = _Recorder(lambda site: None)
        for site in self.sites.values():
            if site.kind in ("observed", "latent") and site.leaves and not isinstance(site.base, Family):
                # Data of the wrong shape is explained later.
                with suppress(RuntimeError, ValueError, IndexError, TypeError), late, Promote(), permitted({}):
                    site.base.log_prob(site.value)
        return [site for site in late.sites.values() if site.kind == "param" and site.name not in self.sites]

    def subsample(self, name: str, size: Any = None, subsample_size: Any = None, *rest: Any) -> Any:
        self.batch_sizes[name] = size if subsample_size is None else subsample_size
        return _subsample(name, size, None, *rest)

    def _process_message(self, msg: Any) -> None:
        msg["stop"] = True
        if msg["type"] not in ("param", "sample"):
            return
        site = self._param(msg) if msg["type"] == "param" else self._sample(msg)
        if site.kind != "param" and site.name in self.sites and site.kind != "plate":
            raise RuntimeError(f"Multiple sample sites named '{site.name}'")
        self.sites[site.name] = site
        value = None if site.kind in ("factor", "deterministic") else self.choose(site)
        if site.kind == "param":
            value = site.value if value is None else value
            if isinstance(site.value, torch.nn.Parameter):
                self.weights[id(site.value)] = value
        if value is not None:
            msg["value"] = value

    def _postprocess_message(self, msg: Any) -> None:
        if msg["type"] in ("param", "sample"):
            self.sites[msg["name"]].value = msg["value"]

    def _param(self, msg: Any) -> Site:
        name, store = msg["name"], pyro.get_param_store()
        value, constraint = (*msg["args"][1:], None)[0], msg["kwargs"]["constraint"]
        if name in self.sites:
            return self.sites[name]
        if msg["fn"] != store.get_param:
            # With module_local_params, a module's statement holds its own value, which is in no store.
            value = self.local[name] = msg["fn"]()
        # The model's own start comes first, since the store may hold another model's params.
        if value is None and name in store:
            value, constraint = store[name], store._constraints[name]
        if value is None:
            raise KeyError(f"param '{name}' has no starting value")
        value = value() if callable(value) else value
        in_module = isinstance(value, torch.nn.Parameter)
        return Site(name, "param", value, constraint=constraint, plates=_plates(msg), in_module=in_module)

    def _sample(self, msg: Any) -> Site:
        if site_is_subsample(msg):
            name = msg["name"]
            return Site(name, "plate", msg["value"], size=msg["fn"].size, batch_size=self.batch_sizes[name])
        return _sample_site(msg, self.evaluate)


def _sample_site(msg: Any, evaluate: Function) -> Site:
    mask = msg["mask"]
    site = Site(
        msg["name"],
        "observed" if msg["is_observed"] else "latent",
        msg["value"],
        msg["fn"].mask(False) if mask is False else msg["fn"],
        plates=_plates(msg),
        scale=msg["scale"],
        handler_mask=mask if isinstance(mask, torch.Tensor) else None,
        evaluate=evaluate,
    )
    if isinstance(site.base, pyro.distributions.Unit):
        site.kind = "factor"
    elif msg["is_observed"] and isinstance(site.base, pyro.distributions.Delta) and site.flat:
        site.kind = "deterministic"
    return site


class _Replay(Messenger):
    """Gives a log density that is called after its model has run the values of that run's params."""

    def __init__(self, values: Mapping[str, Array]) -> None:
        super().__init__()
        self.values = values

    def _pyro_param(self, msg: Any) -> None:
        msg["stop"] = True
        if msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]


def _declare(params: list[Site]) -> None:
    for site in params:
        if not (pyro.settings.get("module_local_params") and (site.in_module or hasattr(site.value, "unconstrained"))):
            pyro.param(site.name, site.value, constraint=site.constraint)
            continue
        # As the module itself would: from its current weight, and past the store.
        weight = site.value if site.in_module else site.value.unconstrained()
        value = torch.distributions.transform_to(site.constraint)(weight)
        if value is not weight:
            value.unconstrained = weakref.ref(weight)
        statement = pyro.poutine.runtime.effectful(lambda *_, value=value, **__: value, type="param")
        statement(site.name, constraint=site.constraint, name=site.name)


def _plates(msg: Any) -> tuple[Plate, ...]:
    return tuple(Plate(frame.name, frame.dim, frame.size) for frame in msg["cond_indep_stack"] if frame.vectorized)


class _Interceptor(Messenger):
    def __init__(self, hide: Collection[str], held: Mapping[str, Array]) -> None:
        super().__init__()
        self.hide, self.held = hide, held
        self.values: dict[str, Array] = {}
        self.sites: dict[str, Site] = {}

    def evaluate(self, function: Function, *args: Any) -> Any:
        with Promote(), _Replay(self.values):
            return function(*args)

    def _process_message(self, msg: Any) -> None:
        name = msg["name"]
        if name in self.held:
            msg["value"] = self.held[name]
        msg["stop"] = msg["stop"] or name in self.held or name in self.hide
        if msg["type"] == "sample" and (name in self.hide or leaves(msg["fn"])):
            self.sites[name] = _sample_site(msg, self.evaluate)
            msg["fn"] = msg["fn"] if msg["stop"] else msg["fn"].mask(False)

    def _postprocess_message(self, msg: Any) -> None:
        if msg["type"] in ("param", "sample"):
            self.values[msg["name"]] = msg["value"]
        if msg["type"] == "sample" and msg["name"] in self.sites:
            self.sites[msg["name"]].value = msg["value"]
