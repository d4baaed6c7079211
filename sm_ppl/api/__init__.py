"""The public functions, written once. Each front door binds them to its host."""

from sm_ppl.api.adapters import Adapters
from sm_ppl.api.assessment import Assessment
from sm_ppl.api.fitting import Fitting
from sm_ppl.api.graphs import Graphs
from sm_ppl.api.loading import Loading
from sm_ppl.api.posteriors import Posteriors
from sm_ppl.api.sampling import Drawing


class Verbs(Adapters, Assessment, Fitting, Graphs, Loading, Posteriors, Drawing):
    """All of them."""
