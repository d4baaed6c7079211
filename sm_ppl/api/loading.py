"""Opening saved fits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sm_ppl.api.base import Verb
from sm_ppl.planning.options import Options
from sm_ppl.results.fit import Fit, history_table
from sm_ppl.results.origin import Origin, network_signature, require_same, require_signature
from sm_ppl.results.storage import read
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.potential import Potential
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Selection, find_structure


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
            The model's arguments, since the file holds no data. A `ScoreModel` needs none.
        support, model_kwargs
            As they were for `fit`.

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
        saved, points = groups["params"], groups.get("points", {})

        def require_shapes(values: Mapping[str, Any]) -> None:
            ours, theirs = ({name: tuple(v.shape) for name, v in each.items()} for each in (saved, values))
            require_same(path, "parameters", dict(ours.items() - theirs.items()), dict(theirs.items() - ours.items()))

        origin: Origin | Network
        if isinstance(model, Network):
            require_same(path, "network", header["model"], model.describe())
            require_shapes(model.weights)
            params = {name: backend.array(value, model.like) for name, value in saved.items()}
            data = model.rows(args[0]) if args else None
            origin = model.changed(params, trained=True, data=data, **groups["inputs"])
            with host.isolated():
                signature = network_signature(origin, points)[1]
        else:
            params, given = (
                {name: backend.export(value) for name, value in saved.items()},
                bool(args or model_kwargs),
            )
            args = (model.example,) if isinstance(model, Potential) and not given else args
            with host.isolated():
                program = Program.bind(host, model, args, model_kwargs, held=groups.get("held"))
                require_shapes(program.probe(0).values)
                structure = find_structure(program, **header["selection"], support=support)
                require_same(path, "scored sites", header["model"], structure.describe())
                run = program.run({name: backend.array(value) for name, value in saved.items()})
                options = Options(
                    selection=Selection(**header["selection"], support=support),
                    refine=header["calibration"] == "likelihood",
                    model_kwargs=model_kwargs,
                )
                origin = Origin(run, structure, options, given or not isinstance(model, Potential))
                signature = origin.signature(points)[1]
        require_signature(path, groups.get("signature", {}), signature)
        stderr = {name: backend.export(value) for name, value in groups.get("stderr", {}).items()}
        facts = [header[name] for name in ("converged", "calibration", "description", "flaw")]
        fit = Fit(params, stderr, *facts, history=None, _origin=origin, _entries=header["entries"])  # type: ignore[misc]
        return replace(fit, history=history_table(groups["training"]["history"])) if "training" in groups else fit
