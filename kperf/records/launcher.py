"""Finds a process's rank in the variables that torchrun, MPI and Slurm set."""

from collections.abc import Mapping

# The innermost launcher comes first: under `srun torchrun`, Slurm counts machines.
VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_in(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns the rank and the world size, or None for a process that runs alone."""
    for names in VARIABLES:
        values = [environment.get(name, "") for name in names]
        if all(value.isascii() and value.isdigit() and len(value) < 9 for value in values):
            rank, size = map(int, values)
            return (rank, size) if size > 1 and rank < size else None
    return None
