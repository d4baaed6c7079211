"""The public functions, written once. Each front door binds them to its host."""

from sm_ppl.verbs.adapters import Adapters
from sm_ppl.verbs.assessment import Assessment
from sm_ppl.verbs.fitting import Fitting
from sm_ppl.verbs.graphs import Graphs
from sm_ppl.verbs.loading import Loading
from sm_ppl.verbs.posteriors import Posteriors
from sm_ppl.verbs.sampling import Sampling


class Verbs(Adapters, Assessment, Fitting, Graphs, Loading, Posteriors, Sampling):
    """All of them."""
