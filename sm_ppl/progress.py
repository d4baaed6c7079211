"""Progress bars."""

from tqdm.auto import tqdm


def progress_bar(shown: bool | None, description: str, total: int | None = None) -> tqdm:
    """By default a bar appears only once the work has taken a while."""
    return tqdm(total=total, desc=description, disable=shown is False, delay=2 if shown is None else 0)
