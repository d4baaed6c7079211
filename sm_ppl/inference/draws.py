"""The values of a model's sites over many draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.inference.linalg import BUDGET
from sm_ppl.models.arguments import Arguments
from sm_ppl.models.program import Program, Run
from sm_ppl.models.site import Site
from sm_ppl.samplers.run import require_room

Values = dict[str, np.ndarray]


def reported(run: Run) -> dict[str, Array]:
    """The parameters and the deterministic sites, but for data that obs_mask has filled in."""
    merged = {site.name.removesuffix("_unobserved") for site in run.of_kind("missing")}
    derived = {site.name: site.value for site in run.of_kind("deterministic") if site.name not in merged}
    return {**run.values, **{name: run.program.backend.array(value) for name, value in derived.items()}}


def require_room_for(run: Run, count: int) -> None:
    size = sum(int(np.prod(value.shape)) for value in reported(run).values())
    require_room(count * size, "Ask for fewer draws, or remove large deterministic sites.")


def site_values(program: Program, run: Function, draws: Values) -> Values:
    """`reported` for each draw, where ``run(draw)`` runs the program."""
    backend, count = program.backend, len(next(iter(draws.values())))
    first = run({name: backend.array(values[0]) for name, values in draws.items()})
    # Without deterministic sites, nothing that grows with the rows is kept.
    rows = [np.prod(site.value.shape) for site in first.of_kind("observed", "deterministic")]
    size = -(-count // -(-count * int(max(rows, default=1)) // (10 * BUDGET)))
    mapped = backend.compile(backend.vmap(lambda draw: reported(run(draw))))
    chunks = [
        mapped(
            {name: backend.array(values[np.arange(i, i + size) % count]) for name, values in draws.items()}
        )
        for i in range(0, count, size)
    ]
    return {
        name: np.concatenate([backend.numpy(c[name]) for c in chunks])[:count] for name in reported(first)
    }


def guide_draws(program: Program, guide: Any, params: Mapping[str, Any], count: int, seed: int) -> Values:
    """Draws of the program's latent sites from a trained guide."""
    host, names = program.host, [parameter.name for parameter in program.parameters]
    arguments: Arguments = program.arguments

    def choose(site: Site) -> Array:
        if site.kind == "param" and site.name not in params:
            raise ScoreMatchingError(
                f"param '{site.name}' has no trained value. Pass SVI's result as params=."
            )
        return params[site.name] if site.kind == "param" else None

    def draw(seed: Any) -> dict[str, Array]:
        sites = host.run(lambda: arguments.call(guide), choose, {}, seed)
        if absent := [name for name in names if name not in sites]:
            raise ScoreMatchingError(f"it does not draw the latent site {listed(absent)}.")
        return {name: sites[name].value for name in names}

    with program.explaining("The guide"):
        draws = {
            name: host.backend.numpy(values) for name, values in host.map_random(draw, count, seed).items()
        }
    if bad := [name for name, values in draws.items() if not np.isfinite(values).all()]:
        raise ScoreMatchingError(
            f"The guide's draws of {listed(bad)} are not finite. Train it with a smaller step."
        )
    return draws
