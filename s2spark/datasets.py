"""Simulated data with few labels, or with a shift between labeled and unlabeled rows, for examples and experiments."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

# Each absorber's peaks, as (center, width, height) on an axis from 0 to 1. Index 0 is the analyte.
_PEAKS = [
    [(0.30, 0.04, 1.0), (0.62, 0.05, 0.6)],
    [(0.36, 0.06, 0.9), (0.80, 0.05, 0.7)],
    [(0.18, 0.05, 0.8), (0.56, 0.07, 0.9)],
]
_NOISE_STD = 0.002


def simulate_spectra(
    *, labeled: int = 60, unlabeled: int = 400, wavelengths: int = 101, seed: int = 0
) -> pd.DataFrame:
    """Return near-infrared spectra of three-component mixtures, measured on two instruments.

    The labeled rows come from instrument A. The unlabeled rows come from instrument B, which has stray
    light and a ripple that A lacks, so a calibration made on A alone is biased on B. Unlabeled rows reduce the
    error most under such a systematic shift.

    The columns are `instrument`, `label` (the analyte's concentration in percent, NaN on instrument B),
    `truth` (the same on every row, to evaluate predictions) and one per wavelength: `nm1100` … `nm2500`.

    >>> simulate_spectra(labeled=2, unlabeled=3, wavelengths=2).columns.tolist()
    ['instrument', 'label', 'truth', 'nm1100', 'nm2500']
    """
    rng = np.random.default_rng(seed)
    row_count = labeled + unlabeled
    axis = np.linspace(0, 1, wavelengths)
    is_instrument_b = np.arange(row_count) >= labeled

    pure_spectra = np.array([sum(_evaluate_peak(axis, *peak) for peak in peaks) for peaks in _PEAKS])
    concentrations = rng.uniform(0.1, 0.5, (row_count, len(_PEAKS)))
    baselines = rng.normal(0, 0.02, (row_count, 2)) @ np.array([np.ones_like(axis), axis])
    artifacts = np.array([_evaluate_peak(axis, 0.28, 0.03, 1.0), np.sin(14 * np.pi * axis)])
    artifact_scales = np.where(
        is_instrument_b[:, None], rng.normal([0.06, 0.02], [0.01, 0.005], (row_count, 2)), 0
    )
    spectra = (
        concentrations @ pure_spectra
        + baselines
        + artifact_scales @ artifacts
        + rng.normal(0, _NOISE_STD, (row_count, wavelengths))
    )

    # Add the reference method's measurement noise, with standard deviation 0.5.
    truth = 100 * concentrations[:, 0] + rng.normal(0, 0.5, row_count)
    metadata = {
        "instrument": np.where(is_instrument_b, "B", "A"),
        "label": np.where(is_instrument_b, np.nan, truth),
        "truth": truth,
    }
    return _build_table(metadata, spectra, axis)


def simulate_fleet(
    *,
    instruments: int = 6,
    labeled: int = 80,
    unlabeled: int = 150,
    standards: int = 0,
    wavelengths: int = 101,
    seed: int = 0,
) -> pd.DataFrame:
    """Return spectra of one product, of nearly constant composition, on instruments "A", "B" and so on.

    Each instrument has `unlabeled` rows, and A has the `labeled` ones too. Each has its own wavelength error,
    resolution, gain, stray light, baseline and noise, all drawn at random. Each row has its own path length,
    baseline, and temperature, which moves the peaks. Only the baselines and the noise are additive, so no
    linear model can correct all of these effects. The columns are those of `simulate_spectra`.

    The first `standards` unlabeled rows are the same samples on every instrument. If there are any, a fourth column
    `standard` numbers them from 1.

    >>> simulate_fleet(instruments=3, labeled=1, unlabeled=1)["instrument"].tolist()
    ['A', 'A', 'B', 'C']
    """
    rng, axis = np.random.default_rng(seed), np.linspace(0, 1, wavelengths)
    instrument_indices = np.append(np.zeros(labeled, int), np.repeat(np.arange(instruments), unlabeled))
    row_count = len(instrument_indices)
    baseline_basis = np.array([np.ones_like(axis), axis, (2 * axis - 1) ** 2])

    def expand_to_rows(values: np.ndarray) -> np.ndarray:
        return values.reshape(instruments, -1)[instrument_indices]

    positions = (
        axis + expand_to_rows(rng.normal(0, 0.004, instruments)) + rng.normal(0, 0.001, (row_count, 1))
    )
    broadening = expand_to_rows(rng.uniform(0.005, 0.02, instruments))
    concentrations = rng.uniform(0.25, 0.35, (row_count, len(_PEAKS)))
    indices_in_domain = np.append(np.full(labeled, unlabeled), np.tile(np.arange(unlabeled), instruments))
    is_standard = indices_in_domain < min(standards, unlabeled)
    concentrations[is_standard] = concentrations[labeled + indices_in_domain[is_standard]]
    absorbance = np.zeros((row_count, wavelengths))
    for concentration, peaks in zip(concentrations.T, _PEAKS, strict=True):
        for center, width, height in peaks:
            observed_width = np.hypot(width, broadening)
            absorbance += concentration[:, None] * _evaluate_peak(
                positions, center, observed_width, height * width / observed_width
            )
    absorbance *= rng.lognormal(0, 0.02, (row_count, 1))
    stray_light = expand_to_rows(rng.uniform(0, 0.03, instruments))
    spectra = -np.log10((1 - stray_light) * 10**-absorbance + stray_light) * expand_to_rows(
        rng.lognormal(0, 0.04, instruments)
    )
    spectra += (
        expand_to_rows(rng.normal(0, 0.03, (instruments, 3))) + rng.normal(0, 0.01, (row_count, 3))
    ) @ baseline_basis
    spectra += expand_to_rows(_NOISE_STD * rng.lognormal(0, 0.3, instruments)) * rng.normal(
        size=spectra.shape
    )

    truth = 100 * concentrations[:, 0] + rng.normal(0, 0.2, row_count)
    names = [chr(ord("A") + index % 26) + str(index // 26 or "") for index in instrument_indices]
    metadata = {
        "instrument": names,
        "label": np.where(np.arange(row_count) < labeled, truth, np.nan),
        "truth": truth,
    }
    if standards:
        metadata["standard"] = np.where(is_standard, indices_in_domain + 1, np.nan)
    return _build_table(metadata, spectra, axis)


def simulate_embeddings(
    *, classes: int = 6, labeled: int = 36, unlabeled: int = 1000, dimensions: int = 96, seed: int = 0
) -> pd.DataFrame:
    """Return unit vectors like the embeddings of documents on `classes` topics, of which `labeled` have a label.

    Each topic has three subtopics, and each document also has a random style that is unrelated to its topic. There is
    no shift. The columns are `label` (NaN on the unlabeled rows), `truth`, and `features`, which holds lists.

    >>> simulate_embeddings(labeled=6, unlabeled=4)["label"].count().item()
    6
    """
    rng, row_count = np.random.default_rng(seed), labeled + unlabeled
    truth = np.append(np.arange(labeled) % classes, rng.integers(classes, size=unlabeled))
    centers = 0.3 * rng.normal(size=(classes, 1, dimensions)) + 0.2 * rng.normal(
        size=(classes, 3, dimensions)
    )
    styles = 0.15 * rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, dimensions))
    vectors = centers[truth, rng.integers(3, size=row_count)] + styles + rng.normal(size=styles.shape)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    labels = np.where(np.arange(row_count) < labeled, truth, np.nan)
    return pd.DataFrame({"label": labels, "truth": truth.astype(float), "features": vectors.tolist()})


def _build_table(metadata: dict[str, Any], spectra: np.ndarray, axis: np.ndarray) -> pd.DataFrame:
    """Return the columns `metadata`, then one column of `spectra` (rows × wavelengths) per point of `axis`."""
    names = [f"nm{nm:.1f}".removesuffix(".0").replace(".", "_") for nm in 1100 + 1400 * axis]
    return pd.concat([pd.DataFrame(metadata), pd.DataFrame(spectra, columns=names)], axis=1)


def _evaluate_peak(
    axis: np.ndarray, center: float, width: float | np.ndarray, height: float | np.ndarray
) -> np.ndarray:
    """Return the Gaussian peak with the standard deviation `width` at each point of `axis`."""
    return height * np.exp(-0.5 * ((axis - center) / width) ** 2)
