"""Tells programs how many cores a sandbox has. Otherwise they start a worker for each core of the host."""

_VARIABLES = (
    "PYTHON_CPU_COUNT",
    "PYTEST_XDIST_AUTO_NUM_WORKERS",
    "DJANGO_TEST_PROCESSES",
    "LOKY_MAX_CPU_COUNT",
    "MODIN_CPUS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "GOMAXPROCS",
    "CARGO_BUILD_JOBS",
    "CMAKE_BUILD_PARALLEL_LEVEL",
    "MAX_JOBS",
)

HOOK_FILE = "appliance_cores.pth"
HOOK = (
    "import os; cores = int('0' + ''.join(filter(str.isdigit, os.environ.get('PYTHON_CPU_COUNT', '')))); "
    "cores and hasattr(os, 'sched_getaffinity') and vars(os).update(cpu_count=lambda cores=cores: cores, "
    "sched_getaffinity=lambda pid, cores=cores, real=os.sched_getaffinity: set(sorted(real(pid))[:cores]))\n"
)
"""Python runs this line at start-up. It does what PYTHON_CPU_COUNT does from 3.13 on, and older xdist follows it."""


def core_variables(cores: int) -> dict[str, str]:
    return dict.fromkeys(_VARIABLES, str(cores))
