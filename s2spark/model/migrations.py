"""Convert the saved state of a stage from each earlier format to the current one, at load."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.source import compute_ridge_statistics
from s2spark.core.arrays import Array
from s2spark.model.serialization import State

FORMAT_VERSION = 4

_KEY_BITS = 22  # the leading bits of a format 2 row hash that become its key


def migrate_state(class_name: str, state: State, version: int) -> State:
    """Return `state`, which a stage of `class_name` saved in format `version`, in `FORMAT_VERSION`."""
    for source_version in range(version, FORMAT_VERSION):
        if state and (migrate := _MIGRATIONS.get((class_name.rpartition(".")[2], source_version))):
            state = migrate(state)
    return state


def _migrate_search_model_1(state: State) -> State:
    """Return `state` in format 2. Format 1 has one output, and none of the summaries that `adapt` needs."""
    coefficients = state["coefficients"].reshape(len(state["results"]), -1, len(state["features"]))
    return state | {"coefficients": coefficients, "fleet": None, "domainType": None, "isAdapted": False}


def _migrate_search_model_2(state: State) -> State:
    """Return `state` in format 3, which adds the ridge fits' statistics, the row keys and the label histories."""
    summary_defaults = {"plan": "", "numSetAside": 0, "corruptFeatures": (), "numDomains": 0}
    state["summary"] = summary_defaults | state["summary"]
    if not (fitted_model := state["fleet"]):
        return state
    source = fitted_model["source"]
    covariance = Covariance(source["variances"], source["axes"])
    source["training_errors"], source["degrees_of_freedom"] = compute_ridge_statistics(
        covariance,
        source["label_covariances"][0],
        source["label_variance"],
        source["ridges"] if source["refits"] else np.zeros_like(source["ridges"]),
    )
    source |= {"key_bits": np.array(_KEY_BITS), "row_keys": np.empty(0, np.uint32)}
    for profiles in (fitted_model["reference"]["profile"], fitted_model["profiles"]):
        _migrate_profiles_2(profiles)
    return state


def _migrate_profiles_2(profiles: State) -> None:
    """Convert the count and the hashes of the labeled rows in `profiles` to a label history, in place."""
    labeled, hashes = profiles.pop("labeled"), profiles.pop("hashes")
    repeat_value = partial(_repeat_value, profiles)
    empty_keys, empty_matrix = repeat_value(np.empty(0, np.uint32)), repeat_value(np.empty((0, 0)))
    profiles["history"] = {
        "sample_count": labeled["count"],
        "sketch": {
            "design": empty_matrix,
            "residuals": empty_matrix,
            "discarded_count": repeat_value(0.0),
            "discarded_squares": repeat_value(0.0),
        },
        "sketched_count": repeat_value(0),
        "prior_mean": empty_matrix,
        "prior_row_count": repeat_value(0),
        "keys": hashes | {"values": (hashes["values"] >> np.uint64(64 - _KEY_BITS)).astype(np.uint32)},
        "obsolete_keys": empty_keys,
        "checksums": empty_keys,
    }
    profiles["errors"] |= {
        "scores": empty_matrix,
        "inflation": repeat_value(1.0),
        "label_bounds": repeat_value(np.array([-np.inf, np.inf])),
    }


def _repeat_value(profiles: State, value: Array | float) -> State:
    """Return the packed entry that has `value` for each of the packed `profiles`."""
    profile_count = len(profiles["count"]["shapes"])
    return {
        "shapes": np.tile(np.array(np.shape(value), int), (profile_count, 1)),
        "values": np.tile(np.ravel(value), profile_count),
    }


def _migrate_search_model_3(state: State) -> State:
    """Return `state` in format 4, which adds transfer standards, spectral candidates and score histograms."""
    if fitted_model := state["fleet"]:
        fitted_model["table"].insert(fitted_model["table"].columns.get_loc("numSetAside"), "numStandards", 0)
        fitted_model["source"] |= {
            "spectral_models": np.empty((0, 0, 0)),
            "spectral_errors": np.empty((0, 0)),
        }
        fitted_model["table"]["candidates"] = ""
        for profiles in (fitted_model["reference"]["profile"], fitted_model["profiles"]):
            profiles["errors"]["histograms"] = {
                "bins": _repeat_value(profiles, np.empty((0, 0, 5))),
                "areas": _repeat_value(profiles, np.empty((0, 0, 2))),
            }
            profiles["history"]["standard_count"] = _repeat_value(profiles, 0)
            profiles["history"]["standard_keys"] = _repeat_value(profiles, np.empty(0, np.uint32))
    return state


_MIGRATIONS: dict[tuple[str, int], Callable[[State], State]] = {
    ("S2NetSearchModel", 1): _migrate_search_model_1,
    ("S2NetSearchModel", 2): _migrate_search_model_2,
    ("S2NetSearchModel", 3): _migrate_search_model_3,
}
