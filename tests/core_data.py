"""Data and Params for the tests of the core."""

from dataclasses import replace

import numpy as np

from s2spark.core.data.training import ROLES, TrainingData, add_sums


def simulate_remote_rows(data, roles, passes):
    """Return `data` with the rows of `roles` available only through chunked passes, which `passes` records."""

    def run_pass(aggregators, nbytes):
        passes.append(list(aggregators))
        sums = {role: {} for role in aggregators}
        for role, aggregator in aggregators.items():
            for chunk in data.get_role_rows(role).block.split_by_rows(97):
                sums[role] = add_sums(sums[role], aggregator(chunk))
        return sums

    role_rows = [
        replace(data.get_role_rows(role), block=None) if role in roles else data.get_role_rows(role)
        for role in ROLES
    ]
    return TrainingData(*role_rows, run_pass)


def sample_params(random):
    def sample_value_or_zero(value):
        return value if random.random() < 0.7 else 0.0

    return {
        "lambda1": sample_value_or_zero(10 ** random.uniform(-3, -1)),
        "lambda2": 10 ** random.uniform(-4, 0),
        "gamma1": sample_value_or_zero(10 ** random.uniform(-2, 1)),
        "gamma2": random.choice([0, 1, 30, 1000, np.inf]),
        "gamma3": sample_value_or_zero(random.uniform(0, 2)),
        "frame": random.choice(["extjt", "jt"]),
        "projection": random.choice(["never", "always", "auto"]),
        "fitIntercept": random.random() < 0.7,
        "standardization": random.random() < 0.7,
        "svdRank": random.choice([None, None, 2]),
    }
