"""Filling a front door with the public names."""

from collections.abc import Sequence
from typing import Any

from sm_ppl import families
from sm_ppl.api import Verbs, names
from sm_ppl.densities.field import MarkovFieldBase
from sm_ppl.tracing.host import Host


def export(door: dict[str, Any], host: Host, own: Sequence[type]) -> list[str]:
    """Add the verbs and the families to a front door's globals, and list all its names. `own` are its classes."""
    verbs = Verbs(host)
    bound = {name: getattr(verbs, name) for name in dir(Verbs) if not name.startswith("_")}
    for name in families.__all__:
        family = getattr(families, name)
        base = door["MarkovField" if issubclass(family, MarkovFieldBase) else "ExponentialFamily"]
        bound[name] = type(name, (family, base), {"__doc__": family.__doc__, "__module__": door["__name__"]})
    door.update(bound)
    shared = [name for name in vars(names) if not name.startswith("_")]
    return sorted([*bound, *shared, *(each.__name__ for each in own)])
