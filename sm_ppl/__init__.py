"""Score matching for models with an intractable normalizing constant.

Import ``sm_ppl.pyro`` or ``sm_ppl.numpyro``. Both export the same names.
"""

from sm_ppl.errors import Interrupted, ModelError, ScoreMatchingError, ScoreMatchingWarning

__all__ = ["Interrupted", "ModelError", "ScoreMatchingError", "ScoreMatchingWarning"]
