"""The public functions, written once. Each front door binds them to its host."""

import inspect

from sm_ppl.api.adapters import Adapters
from sm_ppl.api.assessment import Assessment
from sm_ppl.api.fitting import Fitting
from sm_ppl.api.graphs import Graphs
from sm_ppl.api.loading import Loading
from sm_ppl.api.posteriors import Posteriors
from sm_ppl.api.predictions import Predictions
from sm_ppl.api.sampling import Drawing
from sm_ppl.tracing.failures import explaining


class Verbs(Adapters, Assessment, Fitting, Graphs, Loading, Posteriors, Predictions, Drawing):
    """All of them."""


# The user's code can fail wherever it runs, and not only where it is first checked.
for _name, _verb in inspect.getmembers(Verbs, inspect.isfunction):
    if not _name.startswith("_"):
        setattr(Verbs, _name, explaining()(_verb))
