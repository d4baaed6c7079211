"""Opening saved fits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.api.base import Verb
from sm_ppl.data.arguments import align_arguments, positional_names
from sm_ppl.data.columns import Columns
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.results.fit import FACTS, Fit, history_table
from sm_ppl.results.origin import Origin, network_signature, require_same, require_signature
from sm_ppl.results.saved_options import restore_keywords, unpack_options
from sm_ppl.results.storage import read
from sm_ppl.results.training import Training
from sm_ppl.tracing.binding import bind_program
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.labels import Labels, find_labels
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.potential import Potential
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import find_structure


class Loading(Verb):
    def load(
        self,
        path: Any,
        model: Any,
        *args: Any,
        support: Any = None,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> Fit:
        """Open a file that `Fit.save` wrote.

        Parameters
        ----------
        path : str or Path
        model : callable or ScoreModel
            The model that was fitted. A network may be untrained.
        *args
            The model's arguments, since the file holds no data. A `ScoreModel` needs none. They may be other
            rows than the training rows, and tables are aligned with the saved columns.
        support, model_kwargs
            As they were for `fit`. Keywords that were numbers or text default to their saved values.

        Returns
        -------
        Fit

        Raises
        ------
        ScoreMatchingError
            If the file is damaged, or is from a different model.
        """
        host, backend = self._host, self._host.backend
        header, groups = read(path, "network fit" if isinstance(model, Network) else "fit")
        file = _File(path, header, groups)
        origin: Origin | Network
        if isinstance(model, Network):
            origin = _network(file, model, args)
            params = origin.weights
        else:
            params = {name: backend.export(value) for name, value in groups["params"].items()}
            with host.isolated():
                origin = _origin(file, host, model, args, model_kwargs, support)
        return Fit(
            params,
            {name: backend.export(value) for name, value in groups.get("stderr", {}).items()},
            **{name: header[name] for name in FACTS},
            history=history_table(groups["training"]["history"]) if "training" in groups else None,
            _origin=origin,
            _entries=header["entries"],
        )


class _File(NamedTuple):
    path: Any
    header: dict[str, Any]
    groups: dict[str, dict[str, np.ndarray]]

    @property
    def training(self) -> Training:
        saved = self.header["training"]
        return Training(**saved | {"columns": Columns(**saved["columns"])})

    def require_shapes(self, values: Mapping[str, Any]) -> None:
        saved, found = (
            {(name, tuple(v.shape)) for name, v in each.items()} for each in (self.groups["params"], values)
        )
        require_same(self.path, "parameters", dict(saved - found), dict(found - saved))


def _network(file: _File, model: Network, args: Any) -> Network:
    require_same(file.path, "network", file.header["model"], model.describe())
    file.require_shapes(model.weights)
    weights = {name: model.host.backend.array(value, model.like) for name, value in file.groups["params"].items()}
    known = {"columns": file.training.columns, "digests": tuple(file.training.digests), **file.groups["inputs"]}
    network = model.changed(weights, trained=True, **known)
    network = network.changed(data=network.rows(args[0]) if args else None)
    with model.host.isolated():
        require_signature(file.path, file.groups["signature"], network_signature(network, file.groups["points"])[1])
    return network


def _origin(file: _File, host: Host, model: Any, args: Any, kwargs: Any, support: Any) -> Origin:
    path, header, groups = file
    training, has_data = file.training, bool(args or kwargs) or not isinstance(model, Potential)
    kwargs = restore_keywords(header["options"], kwargs or {}, positional_names(model, len(args)))
    args, kwargs = align_arguments(training.columns, model, args, kwargs) if has_data else ((model.example,), {})
    options = unpack_options(header["options"], groups.get("options", {}), support, kwargs)
    program = bind_program(host, model, args, kwargs, held=groups.get("held"), missing=options.missing)
    file.require_shapes(program.probe(0).values)
    structure = find_structure(program, *options.selection)
    if not structure.matches(header["model"]):
        require_same(path, "scored sites", header["model"], structure.describe())
    run = program.run({name: host.backend.array(value) for name, value in groups["params"].items()})
    if header["version"] == 1 and program.arguments.columns.names:
        _require_entries(file, program)
        training = replace(Training.of(run, structure, has_data=False), lost=training.lost)
    origin = Origin(run, structure, options, has_data, groups.get("estimate", {}).get("covariance"), training)
    require_signature(path, groups.get("signature", {}), origin.signature(groups.get("points", {}))[1])
    return origin


def _require_entries(file: _File, program: Program) -> None:
    """Format 1 kept the columns' names only in labels such as ``beta[age]``."""
    labels, values = find_labels(program.probe(0)), file.groups["params"]
    found = [entry for name, value in values.items() for entry in labels.entries(name, value.shape)]
    numbered = [entry for name, value in values.items() for entry in Labels(labels.dims).entries(name, value.shape)]
    for saved, now, plain in zip(file.header["entries"], found, numbered, strict=False):
        if len({saved, now, plain}) == 3:
            raise ScoreMatchingError(
                f"'{file.path}' has {saved} where these columns give {now}. Pass the columns that were fitted, in "
                "their order."
            )
