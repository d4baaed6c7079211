"""Coordinates in which a field's log likelihood is close to a quadratic."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.normalizers.fields.scores import Simulation
from sm_ppl.tracing.program import Program, Run

_MAX_BEND = 0.3
"""How far, in log density, the draws of a field may be from linear in a chart's coordinates across the posterior."""

_SPARE_PROBES = 6


class Chart(NamedTuple):
    """`coordinates` maps a run to a vector. `linearized` gives those of each of some points, and their Jacobians."""

    coordinates: Callable[[Run], Array]
    linearized: Function

    @classmethod
    def of(cls, program: Program, coordinates: Callable[[Run], Array]) -> "Chart":
        backend = program.backend

        def linearized(point: Array) -> tuple[Array, Array]:
            values, pull = backend.vjp(lambda at: coordinates(program.at(at)), point)
            return values, backend.vmap(pull)(backend.array(np.eye(len(values))))

        one = backend.on_numpy(backend.compile(linearized))
        return cls(coordinates, lambda points: tuple(map(np.array, zip(*map(one, points), strict=True))))


def by_values(program: Program, touched: np.ndarray, free: bool) -> Chart:
    """The values of the sites that own the `touched` coordinates or, with `free`, those coordinates themselves."""
    sites, xp = [each for each in program.parameters if touched[each.place].any()], program.backend.xp

    def coordinates(run: Run) -> Array:
        found = []
        for each in sites:
            site = run.sites[each.name]
            value = (program.transform(site).inv(site.value) if free else site.value).reshape(-1)
            own = touched[each.place]
            found.append(value[np.flatnonzero(own)] if len(value) == len(own) and not own.all() else value)
        return xp.concat(found)

    return Chart.of(program, coordinates)


def natural(simulation: Simulation, plain: Chart, points: np.ndarray) -> Chart | None:
    """The tangent family's natural parameters, unless the log density is near linear in `plain` over `points`.

    Those come from the log densities of a few draws. For an exponential family they are its own, however the model
    computes them, as from a hierarchy that is not centred.
    """
    program, backend, values = simulation.program, simulation.program.backend, plain.linearized(points)[0]
    probes = [backend.array(site.free.states[: 2 * values.shape[1] + _SPARE_PROBES]) for site in simulation.sites]

    def gains(run: Run) -> Array:
        return sum(
            backend.vmap(lambda x, target=site.target: target.log_density(run, x))(states)
            - site.target.log_density(run, backend.array(site.target.data))
            for site, states in zip(simulation.sites, probes, strict=True)
        )

    evaluate = backend.on_numpy(backend.compile(lambda point: gains(program.at(point))))
    table, design = np.array(list(map(evaluate, points))), np.c_[np.ones(len(points)), values - values.mean(0)]
    design = design / np.maximum(np.linalg.norm(design, axis=0), 1e-300)
    if np.std(table - design @ np.linalg.lstsq(design, table)[0]) < _MAX_BEND:
        return None
    tangents = Chart.of(program, gains).linearized(points[:1])[1][0] * points.std(0)
    rank = Spectrum.of(tangents.T @ tangents).nonzero.sum()
    inverse = backend.array(np.linalg.pinv(tangents[:, linalg.qr(tangents, mode="r", pivoting=True)[1][:rank]]))
    return Chart.of(program, lambda run: inverse @ gains(run))
