"""Print the models that `train` and `adapt` have fitted."""

from __future__ import annotations

from collections.abc import Mapping

from s2spark import S2NetSearchModel
from s2spark.cli.domains import print_domains
from s2spark.report import build_headline


def print_models(
    models: Mapping[str, S2NetSearchModel], *, prints_params: bool, prints_domains: bool
) -> None:
    """Print each label's summary and expected error, under a heading if there are several labels."""
    for label, model in models.items():
        if len(models) > 1:
            print(f"\nLabel {label!r}")
        print(model.summary)
        if prints_params:
            subject = "the source's model" if model.getDomainCol() else "the best candidate"
            penalties = ", ".join(f"{name}={value:.3g}" for name, value in model.bestParams.items())
            print(f"Penalties of {subject}: {penalties}")
        if prints_domains:
            print_domains(model)
        print(build_headline(model))
    if len(models) > 1:
        print()
