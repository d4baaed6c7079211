"""The values of a model's sites over many draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Arrays, Backend, Function, Values
from sm_ppl.data.arguments import Arguments
from sm_ppl.errors import ScoreMatchingError, listed, require_room
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.site import Site


def reported(run: Run) -> dict[str, Array]:
    """The parameters and the deterministic sites, but for data that obs_mask has filled in."""
    merged = {site.name.removesuffix("_unobserved") for site in run.of_kind("missing")}
    derived = {site.name: site.value for site in run.of_kind("deterministic") if site.name not in merged}
    return {**run.values, **{name: run.program.backend.array(value) for name, value in derived.items()}}


def require_room_for(run: Run, count: int) -> None:
    size = sum(int(np.prod(value.shape)) for value in reported(run).values())
    require_room(count * size, "Ask for fewer draws, or remove large deterministic sites.")


def site_values(program: Program, run: Function, draws: Arrays) -> Arrays:
    """`reported` for each draw, where ``run(draw)`` runs the program."""
    first = run({name: program.backend.array(values[0]) for name, values in draws.items()})
    cost = max(int(np.prod(site.value.shape)) for site in first.of_kind("observed", "deterministic", "latent"))
    found = map_draws(program.backend, lambda draw: reported(run(draw)), draws, cost)
    return {name: found[name] for name in reported(first)}


def map_draws(backend: Backend, function: Function, draws: Arrays, cost: int) -> Arrays:
    """Apply a function from a dict to a dict to each draw, where one call holds about `cost` numbers."""
    count, mapped = count_of(draws), backend.compile(backend.vmap(function))
    size = -(-count // -(-count * max(cost, 1) // backend.chunk))
    chunks = [
        mapped({name: backend.array(values[np.arange(i, i + size) % count]) for name, values in draws.items()})
        for i in range(0, count, size)
    ]
    return {name: np.concatenate([backend.numpy(chunk[name]) for chunk in chunks])[:count] for name in chunks[0]}


def notable(draws: Arrays) -> list[int]:
    """The most central draw, then the few that lie farthest out."""
    flat = np.concatenate([values.reshape(len(values), -1) for values in draws.values()], 1)
    z = (flat - flat.mean(0)) / np.maximum(flat.std(0), 1e-300)
    distance, ends = np.square(z).sum(1), np.unique([z.argmin(0), z.argmax(0)])
    return [int(distance.argmin()), *ends[np.argsort(-distance[ends])[:6]].tolist()]


def notable_values(backend: Backend, draws: Arrays) -> list[Values]:
    return [{name: backend.array(values[i]) for name, values in draws.items()} for i in notable(draws)]


def count_of(draws: Mapping[str, Array]) -> int:
    return len(next(iter(draws.values())))


def guide_draws(program: Program, guide: Any, params: Mapping[str, Any], count: int, seed: int) -> Arrays:
    """Draws of the program's latent sites from a trained guide."""
    host, names = program.host, [parameter.name for parameter in program.parameters]
    arguments: Arguments = program.arguments

    def choose(site: Site) -> Array:
        if site.kind == "param" and site.name not in params:
            raise ScoreMatchingError(f"param '{site.name}' has no trained value. Pass SVI's result as params=.")
        return params[site.name] if site.kind == "param" else None

    def draw(seed: Any) -> dict[str, Array]:
        sites = host.run(lambda: arguments.call(guide), choose, {}, seed)
        if absent := [name for name in names if name not in sites]:
            raise ScoreMatchingError(f"it does not draw the latent site {listed(absent)}.")
        return {name: sites[name].value for name in names}

    with program.explaining("The guide"):
        draws = {name: host.backend.numpy(values) for name, values in host.map_random(draw, count, seed).items()}
    if bad := [name for name, values in draws.items() if not np.isfinite(values).all()]:
        raise ScoreMatchingError(f"The guide's draws of {listed(bad)} are not finite. Train it with a smaller step.")
    return draws
