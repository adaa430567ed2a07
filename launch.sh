#!/usr/bin/env bash
# bash launch.sh [RECIPE] [key=value ...]   sets up this machine and trains
# bash launch.sh COMMAND ...                runs any command of `appliance`; see --help
# bash launch.sh test [PYTEST ARGUMENTS]    runs the tests; with --quick, only the quick ones
# bash launch.sh benchmark NAME ...         runs a benchmark
# bash launch.sh lint                       runs the linters
# docs/install.md says what is installed, and where.
[ -n "${BASH_VERSION:-}" ] || exec bash "$0" "$@"
set -euo pipefail

# Either would put foreign packages ahead of the locked ones.
unset PYTHONHOME PYTHONPATH

checkout=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source=setup/environment.sh
source "$checkout/setup/environment.sh"
# shellcheck source=setup/checks.sh
source "$checkout/setup/checks.sh"

case ${1:-} in
test) run_tests "$checkout" "${@:2}" ;;
benchmark) run_benchmark "$checkout" "${@:2}" ;;
lint) run_lint "$checkout" ;;
*)
    environment=$(ensure_environment "$checkout" main base)
    exec "$environment/bin/python" -P -m appliance launch "$@"
    ;;
esac
