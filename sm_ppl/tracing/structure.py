"""Which sites are score-matched, and which factors belong to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.base import Part
from sm_ppl.errors import ModelError, ScoreMatchingError, listed, require_known
from sm_ppl.supports import Real
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.bounds import require_same_bounds, with_supports
from sm_ppl.tracing.fields import Dependent, Nodes, dependent_block, is_dependent, is_field, local_support
from sm_ppl.tracing.leaves import has_leaves_by_row
from sm_ppl.tracing.partial import with_censoring, with_gaps
from sm_ppl.tracing.priors import varying_priors
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.site import Site
from sm_ppl.tracing.validation import require_finite_sites, require_possible

Names = str | Sequence[str] | None

_ATTEMPTS = 4
_VARYING = "bounds that vary"


class Selection(NamedTuple):
    """The ``sites=``, ``data=`` and ``support=`` that say what is scored."""

    sites: Names = None
    data: Names = None
    support: Any = None


@dataclass(frozen=True)
class Structure:
    """The blocks of a model, and the sites that score matching replaces.

    Attributes
    ----------
    priors : tuple of str
        The unnormalized latent sites whose normalizers enter the posterior.
    needs_likelihood : str or None
        Why score matching does not apply, to follow "because".
    """

    blocks: tuple[Block, ...]
    replaced: frozenset[str]
    priors: tuple[str, ...] = ()
    needs_likelihood: str | None = None

    @property
    def dependent(self) -> bool:
        """Whether its blocks are fields or single observations. Then none has independent rows."""
        return any(isinstance(block, Dependent) for block in self.blocks)

    def require_rows(self, what: str, remedy: str) -> None:
        if self.dependent:
            raise ScoreMatchingError(
                f"{self.blocks[0].label} is a field or a single observation, whose values are dependent, but {what} "
                f"needs independent rows. {remedy}"
            )

    def describe(self) -> str:
        parts = [(part, block.frame) for block in self.blocks for part in block.parts]
        return ", ".join(f"{part.name} in {_VARYING if frame else part.support}" for part, frame in parts)

    def matches(self, description: str) -> bool:
        """Whether it may be the same model's. Bounds that vary among some rows need not among others."""
        return description == self.describe() or _VARYING in description + self.describe()

    def require_same(self, run: Run) -> None:
        """Refuse a dependence that the start hid, and that shows in a run at the answer."""
        for block in self.blocks:
            for part in block.parts:
                if len(run.of_kind("factor")) > len(block.factors) and (
                    late := _factors_of(run, part) - {*block.factors}
                ):
                    raise ScoreMatchingError(
                        f"The factor {listed(sorted(late))} depends on '{part.name}' at the answer, but not at the "
                        "start. Start where it does with init=, or add it to the log density."
                    )
            if isinstance(block, Dependent):
                local_support(run, block.parts[0].name, run.program.probe(0))
            else:
                require_same_bounds(run, block)

    def log_rest(self, run: Run) -> Array:
        """The log density of all else: priors, ordinary likelihoods and other factors."""
        xp = run.program.backend.xp
        sites = [site for site in run.of_kind("latent", "observed", "factor") if site.name not in self.replaced]
        return sum(xp.sum(site.scale * site.log_prob(run.program.backend)) for site in sites)


def find_structure(
    program: Program,
    sites: Names = None,
    data: Names = None,
    support: Any = None,
    also: str | None = None,
    fitting: bool = False,
) -> Structure:
    """`also` names an observed site to score beside the default ones. `fitting` is as for `is_dependent`."""
    run = program.probe(0)
    arguments = _as_list(data)
    require_known("data", arguments, list(program.arguments.arrays))
    for site in run.of_kind("observed"):
        _require_shape(site)
    require_finite_sites(run, arguments)
    _require_determinism(run)
    names = _scored_sites(run, sites, data)
    coupled = [site.name for site in run.of_kind("observed") if site.cells is not None and not site.separable]
    names += [
        name
        for name in run.sites
        if name in (also, *coupled) and name not in names and run.sites[name].kind == "observed"
    ]
    for site in run.of_kind("observed"):
        if site.name not in names and site.name not in program.placeholders and not site.flat:
            require_possible(run, site)
    observed = {name: _argument_of(run, run.sites[name].value) for name in names}
    arguments = [name for name in arguments if name not in observed.values()]
    drafts = [Part(name, (), True, argument) for name, argument in observed.items()]
    drafts += [Part(name, (), False, name) for name in arguments]
    groups: list[tuple[list[Part], set[str]]] = []
    for part in drafts:
        parts, factors = [part], _factors_of(run, part)
        for group in [group for group in groups if group[1] & factors]:
            groups.remove(group)
            parts, factors = group[0] + parts, group[1] | factors
        groups.append((parts, factors))
    blocks = tuple(_block(run, parts, sorted(factors), support, fitting) for parts, factors in groups)
    if len({isinstance(block, Dependent) for block in blocks}) > 1:
        raise ScoreMatchingError(
            f"Site {listed([block.parts[0].name for block in blocks])} mix a field or a single observation with "
            "unnormalized rows, which cannot be fitted together. Fit them apart, or write the rows as a MarkovField "
            "without edges."
        )
    if any(block.marginal and isinstance(block, Dependent) for block in blocks):
        _require_unread(run, blocks)
    replaced = {name for block in blocks for name in block.terms}
    priors = varying_priors(run)
    replaced |= _normalizers(run, blocks, replaced) if blocks else set()
    return Structure(blocks, frozenset(replaced), priors, _needs_likelihood(run, blocks, priors))


def _needs_likelihood(run: Run, blocks: tuple[Block, ...], priors: tuple[str, ...]) -> str | None:
    for block in blocks:
        causes = {
            "is one observation without a graph, whose terms a MarkovField would give": (
                isinstance(block, Dependent) and not isinstance(block, Nodes)
            ),
            "has missing cells, which must be integrated out": block.marginal,
            "has censored values, which stand for the mass of a tail": block.censored,
            "has bounds that depend on parameters, which the score cannot see": block.moves,
            "is a mixture, whose weights need the normalizer of each component": any(
                run.sites[name].mixes for name in block.terms
            ),
        }
        if cause := next((cause for cause, holds in causes.items() if holds), None):
            return f"{block.label.lower()} {cause}"
    return f"the prior of {listed(list(priors))} has a normalizer that depends on other parameters" if priors else None


def _require_unread(run: Run, blocks: tuple[Block, ...]) -> None:
    """No other site may depend on the missing nodes of a field."""
    for block in [block for block in blocks if block.marginal]:
        part, shape = block.parts[0], run.sites[block.parts[0].name].value.shape
        x, gaps = np.asarray(block.filled), block.gaps(run)
        other = np.where(gaps, block.support.other(run.program.backend, x, np.random.default_rng(0)), x)
        values = [run.program.backend.array(each.reshape(shape)) for each in (x, other)]
        ours, theirs = [
            run.program.run(run.values, {part.name: v}, part.argument and {part.argument: v}) for v in values
        ]
        if readers := _changed(ours, theirs, "observed", "latent", "factor") - {part.name}:
            raise ScoreMatchingError(
                f"Site {listed(sorted(readers))} depends on missing values of {block.label.lower()}. Give them one "
                "joint density, as a field whose nodes have a column for each."
            )


def _as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _scored_sites(run: Run, sites: Names, data: Names) -> list[str]:
    observed = run.of_kind("observed")
    unnormalized = [site.name for site in observed if site.unnormalized or (site.flat and _is_used(run, site))]
    if sites is None and not (unnormalized or data) and any(site.leaves for site in run.of_kind("latent")):
        if not run.of_kind("observed", "factor"):
            latent = next(site.name for site in run.of_kind("latent") if site.leaves)
            raise ScoreMatchingError(f"Site '{latent}' is unnormalized but has no data. Pass it with obs=.")
        return []  # Only a prior is unnormalized, and the likelihoods are the host's own.
    if sites is None:
        names = unnormalized if unnormalized or data else [site.name for site in observed if not site.flat]
    else:
        known = [site.name for site in observed]
        names = [f"{name}_observed" if f"{name}_observed" in known else name for name in _as_list(sites)]
        require_known("sites", names, known)
        if left := [name for name in unnormalized if name not in names]:
            raise ScoreMatchingError(f"Site {listed(left)} is unnormalized, so it has no likelihood. Add it to sites=.")
    if not names and not data:
        raise ScoreMatchingError(
            "The model has no observed site to score. Pass the data with obs=, check the names given to "
            "condition, or name the argument that a factor is computed from with data=."
        )
    return names


def _is_used(run: Run, site: Site) -> bool:
    return site.improper or bool(_factors_of(run, Part(site.name, (), True, _argument_of(run, site.value))))


def _same(run: Run, a: Array, b: Array) -> bool:
    a, b = run.program.backend.numpy(a), run.program.backend.numpy(b)
    return a.shape == b.shape and np.array_equal(a, b, equal_nan=True)


def _argument_of(run: Run, value: Array) -> str | None:
    return next((name for name, array in run.program.arguments.arrays.items() if _same(run, array, value)), None)


def _disturbed(run: Run, value: Array, attempt: int = 0) -> Array:
    """Other values like `value`. At first whole numbers stay whole, and signs stay as they are."""
    array, rng = np.nan_to_num(run.program.backend.numpy(value), nan=0.5), np.random.default_rng(attempt)
    if array.dtype.kind == "f" and (np.any(array % 1 > 0) or attempt == _ATTEMPTS - 1):
        other = array * rng.uniform(0.8, 0.9, array.shape) + (attempt > 0) * rng.uniform(0.1, 0.3, array.shape)
    else:
        other = np.where(array == 0, 1, array - np.sign(array.astype(int))).astype(array.dtype)
        other = np.where(rng.random(array.shape) < 0.5, array, other) if attempt else other
    return run.program.backend.array(other)


def _changed(run: Run, other: Run, *kinds: str) -> set[str]:
    """The sites whose log densities differ between two runs."""
    changed, backend = set(), run.program.backend
    for site in [site for site in run.of_kind(*kinds) if not site.learned]:
        with run.program.explaining(f"Site '{site.name}'"):
            if not _same(run, *(backend.once(each.log_prob, backend) for each in (site, other.sites[site.name]))):
                changed.add(site.name)
    return changed


def _require_determinism(run: Run) -> None:
    missing = {site.name: _disturbed(run, site.value) for site in run.of_kind("missing") if run.program.gaps is None}
    if changed := _changed(run, run.program.run(run.values, missing, seed=1), "observed", "factor", "latent"):
        raise ScoreMatchingError(
            f"The density of site {listed(sorted(changed))} changes between runs with the same parameters. It "
            "depends on a random draw outside any visible site, such as dropout or a blocked latent, or on "
            "entries that obs_mask leaves out. Make every random quantity a latent site."
        )


def _require_shape(site: Site) -> None:
    shape, event = tuple(site.value.shape), site.event_shape
    fits = len(shape) >= len(site.shape) and all(
        size == have or (size == 1 and axis >= len(event))
        for axis, (size, have) in enumerate(zip(site.shape[::-1], shape[::-1], strict=False))
    )
    extra = site.plates and len(shape) - len(event) > max(-plate.dim for plate in site.plates)
    if not fits and is_field(site):
        raise ScoreMatchingError(
            f"Site '{site.name}' has data of shape {shape}, but its plates and its graph call for shape {site.shape}. "
            "Flatten a lattice in the order of the graph's nodes, and pass size= if the last nodes have no edges. "
            "Mark missing nodes with NaN, since obs_mask takes whole values only."
        )
    if not fits or (extra and len(shape) > len(site.shape)):
        raise ScoreMatchingError(
            f"Site '{site.name}' has data of shape {shape}, but its plates and event_shape {event} call for "
            f"shape {site.shape}. Pass all rows, on the first axis, and set event_shape to the shape of one row."
        )
    if not prod(shape):
        raise ScoreMatchingError(f"Site '{site.name}' has no rows. Pass the data to fit.")


def _factors_of(run: Run, part: Part) -> set[str]:
    """The factors that depend on a part."""
    program = run.program
    if not run.of_kind("factor"):
        return set()
    value = run.sites[part.name].value if part.is_site else program.arguments.arrays[part.name]
    fixed, factors = {site.name: site.value for site in run.of_kind("observed")}, set[str]()
    # A symmetry can hide a dependence from any one change.
    for attempt in range(_ATTEMPTS):
        if len(factors) < len(run.of_kind("factor")):
            other = _disturbed(run, value, attempt)
            data = {**fixed, part.name: other} if part.is_site else fixed
            factors |= _changed(run, program.run(run.values, data, part.argument and {part.argument: other}), "factor")
    if part.is_site and part.argument is None:
        for name, array in program.arguments.arrays.items():
            arrays = {name: _disturbed(run, array)}
            if program.backend.numpy(array).dtype.kind != "f" or _same(
                run, fixed[part.name], program.run(run.values, None, arrays).sites[part.name].value
            ):
                continue
            # A factor that also follows the site may read covariates from the same table.
            bypass = _changed(run, program.run(run.values, fixed, arrays), "factor") - factors
            if bypass:
                raise ScoreMatchingError(
                    f"The factor {listed(sorted(bypass))} is computed from the argument '{name}', which site "
                    f"'{part.name}' observes in another form. Compute it from the value that sample returns."
                )
    return factors


def _block(run: Run, drafts: list[Part], factors: list[str], support: Any, fitting: bool) -> Block:
    arrays = run.program.arguments.arrays
    shapes = {p.name: tuple((run.sites[p.name].value if p.is_site else arrays[p.name]).shape) for p in drafts}
    label, first = f"Site {listed(list(shapes))}", next(iter(shapes.values()))
    sites = [run.sites[part.name] for part in drafts if part.is_site]
    if not factors and (not sites or any(site.flat for site in sites)):
        raise ScoreMatchingError(
            f"{label} has no density: no factor depends on it. Compute the factor from the value that sample "
            "returns, or from the argument that data= names."
        )
    if whole := next(
        (p for p in drafts if p.is_site and is_dependent(run.sites[p.name], fitting and not factors)), None
    ):
        return dependent_block(run, whole, factors, support.get(whole.name) if isinstance(support, dict) else support)
    batches = [_row_axes(site, shapes[site.name][: len(shapes[site.name]) - len(site.event_shape)]) for site in sites]
    batches += [_row_axes(run.sites[name], _factor_shape(run.sites[name], first)) for name in factors]
    rows = min((batch for batch in batches if batch), key=len, default=first[:1])
    if not rows:
        raise ScoreMatchingError(f"{label} holds a single value. Observe all rows at one site, in a vectorized plate.")
    if any(shape[: len(rows)] != rows for shape in [*shapes.values(), *filter(None, batches)]):
        found = {**shapes, **{name: tuple(run.sites[name].value.shape[:-1]) for name in factors}}
        raise ScoreMatchingError(f"{label} needs the same rows on the leading axes of its data and factors: {found}.")
    parts = tuple(part._replace(event_shape=shapes[part.name][len(rows) :]) for part in drafts)
    block = with_supports(run, Block(parts, Real(), summed=not all(batches), factors=tuple(factors)), support)
    pinned = block.pinned or any(site.mixes and has_leaves_by_row(run, site, rows) for site in sites)
    return with_gaps(run, with_censoring(run, replace(block, pinned=pinned)))


def _row_axes(site: Site, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch without those trailing axes, outside any plate, that look like a table's columns."""
    end = len(batch) + max(plate.dim for plate in site.plates) + 1 if site.plates else 1
    varies = np.ndim(site.scale) > 0 or site.censored is not None
    return batch[:end] if prod(batch[:end]) >= prod(batch[end:]) and not varies else batch


def _factor_shape(site: Site, data_shape: tuple[int, ...]) -> tuple[int, ...]:
    shape = tuple(site.value.shape[:-1])
    if site.plates and prod(site.shape) != prod(shape):
        raise ScoreMatchingError(
            f"The factor '{site.name}' has shape {shape}, which its plate broadcasts to {site.shape}, counting "
            f"each row many times. For data of shape {data_shape}, give one value for each row of the plate."
        )
    return shape


def _normalizers(run: Run, blocks: tuple[Block, ...], replaced: set[str]) -> set[str]:
    """Factors beside the data that do not depend on it: part of each row's unknown constant, not a prior."""
    plates = {plate.name for name in replaced for plate in run.sites[name].plates}
    found = set()
    for site in run.of_kind("factor"):
        inside = {plate.name for plate in site.plates}
        if site.name in replaced:
            continue
        if not plates or not plates <= inside:
            _require_prior(run, blocks[0], site)
            continue
        values = run.program.backend.numpy(site.log_prob(run.program.backend))
        if np.ptp(values) > 0 and site.name in _changed(run, run.program.probe(1), "factor"):
            raise ScoreMatchingError(
                f"The factor '{site.name}' shares a plate with {blocks[0].label.lower()} but does not depend on "
                "it. If it is part of that density, add it to the factor that does. If it is the likelihood of "
                "other data, give it a plate of its own."
            )
        found.add(site.name)
    return found


def _require_prior(run: Run, block: Block, factor: Site) -> None:
    """Refuse a factor of the parameters that follows the number of rows but not their values, as log Z does."""
    program, backend, rows = run.program, run.program.backend, block.row_shape(run)[0]
    columns = {name: array for name, array in program.arguments.arrays.items() if array.shape[:1] == (rows,)}

    def total(run: Run) -> float:
        return float(backend.numpy(run.sites[factor.name].log_prob(backend)).sum())

    try:
        with program.explaining("Half of the rows"):
            halves = [
                total(program.with_arrays({name: array[part] for name, array in columns.items()}).run(run.values))
                for part in (slice(rows // 2), slice(rows - rows // 2, rows))
            ]
    except ModelError:  # The model takes no other number of rows.
        return
    if np.isclose(halves[0], halves[1], rtol=1e-12, atol=0) and halves[0] != total(run) != total(program.probe(1)):
        raise ScoreMatchingError(
            f"The factor '{factor.name}' grows with the number of rows of {block.label.lower()} but does not depend "
            "on them, as a normalizer does, and would be counted as a prior. Remove it, since score matching needs "
            "no normalizer. If it is a prior, write it without the number of rows."
        )
