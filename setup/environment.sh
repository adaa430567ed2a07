# shellcheck shell=bash
# Finds or builds the environments that launch.sh runs in.

# The same rule as in appliance/utils/paths.py.
state_folder() {
    local user=~
    local folder=${APPLIANCE_HOME:-${XDG_DATA_HOME:-$user/.local/share}/appliance}
    if [[ $folder == \~ || $folder == \~/* ]]; then folder=$user${folder:1}; fi
    if [[ $folder != /* ]]; then folder=$PWD/$folder; fi
    printf '%s\n' "$folder"
}

# Prints the folder of the environment named $2 for the checkout $1. The other arguments are its layers of locks.
# What the environment is made from is in the folder's name, so a change builds a new one beside any that is in use.
ensure_environment() (
    root=$1 name=$2
    shift 2
    home=$(state_folder)
    key=$({
        printf '%s\n' "$root" "${APPLIANCE_PYTHON:-}" "$@"
        cat "$root"/setup/locks/*.txt "$root/appliance/install/environment.py"
    } | sha256sum)
    folder=$home/envs/$name-${key:0:12}
    if [[ ! -e $folder/ready || ! -x $folder/bin/python ]]; then
        # shellcheck source=setup/pip_settings.sh
        source "$root/setup/pip_settings.sh"
        # shellcheck source=setup/tools.sh
        source "$root/setup/tools.sh"
        if ! mkdir -p "$home/envs" 2>/dev/null || [[ ! -w $home/envs ]]; then
            fail "Cannot write to $home." "Set APPLIANCE_HOME to a folder of yours that has 10 GiB free."
        fi
        say "Setting up in $home"
        export_pip_settings
        export_default UV_CACHE_DIR "$home/cache/uv"
        uv=$(ensure_uv "$home") || exit
        python=$(ensure_python "$home" "$uv") || exit
        "$python" -I -B "$root/setup/build_environment.py" "$uv" "$folder" "$@" >&2 || exit
    fi
    printf '%s\n' "$folder"
)
