"""The names of the columns that a model was fitted to, by which later tables are aligned."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from sm_ppl.data.tables import Table, as_table
from sm_ppl.errors import ScoreMatchingError, listed


@dataclass(frozen=True)
class Columns:
    """The columns of each argument that was a table. Its fields are fit for JSON.

    Attributes
    ----------
    names : dict
        By argument, the columns' labels as text.
    by_name : list of str
        The arguments that the model takes as tables, and picks its own columns from.
    """

    names: dict[str, list[str]] = field(default_factory=dict)
    by_name: list[str] = field(default_factory=list)

    def align(self, argument: str, value: Any, others: Collection[str] = ()) -> Any:
        """`value` with its columns in the known order. What has no names is left as it is.

        `others` are the call's other arguments, whose columns cannot be this one's.
        """
        table = as_table(value) if self.names else None
        if isinstance(value, pd.Series) and set(map(str, value.index)) & set(self.names.get(argument, ())):
            table = Table(list(value.index), value.iloc.__getitem__, value.take)  # One row of a table.
        if table is None:
            return value
        given, known = table.names, argument
        if argument not in self.names:
            # Another model of the same posterior may call the argument otherwise.
            unclaimed = (name for name in self.names if name not in others)
            known = next((name for name in unclaimed if set(self.names[name]) & set(given)), argument)
        wanted = self.names.get(known, given)
        if given == wanted:
            return value
        places = {name: i for i, name in enumerate(given)}
        missing = [name for name in wanted if name not in places]
        extra = [i for i, name in enumerate(given) if name not in wanted]
        # A model that picks columns may do without some. Renamed ones would pass unseen if it took them by position.
        if missing and (known not in self.by_name or len(missing) == len(extra)):
            raise ScoreMatchingError(
                f"'{argument}' lacks the column {listed(missing)}. It has {listed(given)}, but the model was fitted "
                f"to {listed(wanted)}. Pass those columns, or a plain array to have it read by position."
            )
        if repeated := [name for name, count in (Counter(given) | Counter(wanted)).items() if count > 1]:
            raise ScoreMatchingError(
                f"'{argument}' cannot be aligned with the columns that the model was fitted to, {listed(wanted)}, "
                f"since the name {listed(repeated)} is repeated. Pass just those columns, in that order."
            )
        chosen = [places[name] for name in wanted if name in places]
        return table.select(chosen + extra if known in self.by_name else chosen)
