"""The sizes at which a fit changes its algorithm or raises an error. docs/limits.md documents them."""

from dataclasses import dataclass

GRAM_FEATURES = 4096  # above this feature count, no p × p matrix is formed
TEXT_FEATURES = 1024  # above this feature count, a search on sparse rows may skip the p × p matrix
TASK_ELEMENTS = 2**22  # the maximum rows × features of one role in a task's memory
MAX_COLLECTED_VALUES = 2**24  # the maximum nonzero values of wide or sparse rows that the driver collects
ROW_VALUES = 3  # the storage of a row's label, weight, fold and index, in sparse values
VALUE_BYTES = 12  # the size of a sparse value and its index
MIN_DENSE_FRACTION = 0.2  # the density from which BLAS is much faster than sparse products
BATCH_ELEMENTS = 2**22  # the maximum fits × features in one solver batch
MAX_DOMAINS, MAX_DOMAIN_COEFFICIENTS = 10_000, 2**23  # every scoring task receives all of a model's domains
CACHED_VALUES = 2**16  # the number of values in a chunk that fits in the CPU cache
_QUADRATIC_GAMMA2 = 0.01  # per unlabeled row


@dataclass(frozen=True)
class Limits:
    """The thresholds of the plan. Tests lower them to run the large-data algorithms on small data."""

    features: int = 2**24  # the maximum feature count, as a model's coefficients are dense
    task_elements: int = TASK_ELEMENTS
    collected_values: int = MAX_COLLECTED_VALUES
    kernel_rows: int = 8192  # the maximum n of an n × n kernel matrix
    kernel_elements: int = 2**29  # the maximum rows × features that a kernel is computed from
    dense_elements: int = 2**26  # the maximum size of a dense matrix that the driver caches
    # Up to this labeled row count, fold assignment always detects replicates.
    fold_assignment_rows: int = 20_000
    local_svd_rows: int = 10_000  # up to this many unlabeled rows, a local SVD is faster than RowMatrix
    sampled_rows: int = 2**16  # the minimum size of a default search's sample of the unlabeled rows
    sampled_bytes: int = 2**24  # from this input size, a default search counts the rows, to sample them
    hessian_flops: float = 2e10  # the maximum cost of an exact Hessian of rows in memory
    message_bytes: int = 100 * 2**20  # the largest message to or from a task, under Connect's 128 MB limit
    fetch_bytes: int = 2**27  # the maximum size of one collect to the driver
    coefficients: int = 2**28  # the maximum coefficient count over all fits of a search


LIMITS = Limits()


def is_nearly_quadratic(gamma2: float, unlabeled_count: int) -> bool:
    """Return whether `gamma2` is so small that pseudo-observations approximate the unlabeled term."""
    return gamma2 <= _QUADRATIC_GAMMA2 * unlabeled_count
