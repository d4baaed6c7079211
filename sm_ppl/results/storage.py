"""One safetensors file, with a JSON header among its metadata."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sm_ppl.errors import ScoreMatchingError

FORMAT_VERSION = 2

_FORMAT_1_OBJECTIVES: dict[str, dict[str, Any]] = {
    "Exact(weight='robust')": {"name": "Exact", "weight": "robust"},
    "Exact(weight=None)": {"name": "Exact", "weight": None},
    "RatioMatching()": {"name": "RatioMatching"},
    "DiscreteFisher()": {"name": "DiscreteFisher"},
}
"""The objectives, other than the defaults, that a description tells whole."""

Groups = Mapping[str, Mapping[str, np.ndarray]]


def write(path: Any, header: Mapping[str, Any], groups: Groups) -> None:
    """The file appears whole or not at all."""
    path = Path(path)
    arrays = {f"{group}/{name}": np.array(a, order="C") for group, each in groups.items() for name, a in each.items()}
    header = {**header, "version": FORMAT_VERSION, "order": list(arrays)}
    header["digest"] = _seal(header, arrays)
    if path.is_dir() or not path.parent.is_dir():
        raise ScoreMatchingError(f"Cannot write '{path}'. Give the path of a file, in a folder that exists.")
    with TemporaryDirectory(dir=path.parent) as folder:
        with open(Path(folder, "part"), "wb") as file:
            file.write(save(arrays, {"sm_ppl": json.dumps(header)}))
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def read(path: Any, *kinds: str) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
    """The header, with the keys of the present format, and the arrays by group."""
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            header = json.loads(file.metadata()["sm_ppl"])
            if header["version"] > FORMAT_VERSION:
                raise ScoreMatchingError(
                    f"'{path}' has format version {header['version']}. Upgrade sm_ppl, unless the file is damaged."
                )
            arrays = {name: file.get_tensor(name) for name in header["order"]}
        saved = header.pop("digest")
        if saved != (digest(arrays) if header["version"] == 1 else _seal(header, arrays)):
            raise SafetensorError("its contents have changed")
        header = _from_format_1(header) if header["version"] == 1 else header
    except (SafetensorError, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ScoreMatchingError(
            f"'{path}' cannot be read: it is missing, truncated, damaged or was not written by sm_ppl ({error})."
        ) from None
    if header["kind"] not in kinds:
        raise ScoreMatchingError(f"'{path}' holds a saved {header['kind']}, but a saved {kinds[0]} is needed here.")
    groups: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        group, name = key.split("/", 1)
        groups.setdefault(group, {})[name] = array
    return header, groups


def digest(arrays: Mapping[str, np.ndarray]) -> str:
    state = hashlib.sha256()
    for name, array in arrays.items():
        state.update(name.encode())
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()


def _seal(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    """A digest of all that a file holds."""
    layout = [(array.dtype.str, array.shape) for array in arrays.values()]
    return hashlib.sha256(json.dumps([header, layout, digest(arrays)]).encode()).hexdigest()


def _from_format_1(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept no columns, data digest or plan, and of the options only what its description says."""
    if header["kind"] == "checkpoint":
        return header
    training: dict[str, Any] = {"columns": {}, "site_columns": {}, "digests": [], "lost": []}
    if header["kind"] == "network fit":
        return {**header, "plan": "", "training": training}
    description, calibration = header["description"], header["calibration"]
    options = {
        "selection": header["selection"],
        "objective": _FORMAT_1_OBJECTIVES.get(description.split(" on ")[0]),
        "calibration": float(calibration) if calibration[0].isdigit() else "auto",
        "refine": calibration == "likelihood",
        "seed": 0,
        "settings": {},
        "keywords": [],
    }
    if calibration == "temperature":
        options["calibration"] = calibration
    if re.search("Sliced|Denoising|Explicit|weight='(?!auto'|robust')", description):
        training["lost"] = ["objective"]
    return {**header, "plan": "", "options": options, "training": training}
