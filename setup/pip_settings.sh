#!/usr/bin/env bash
# uv reads none of pip's configuration, which is where most machines name their mirror. This file translates it.
# Source it for its functions, or run `pip_settings.sh uv pip install ...` to install with the result.
# Values travel in the environment, because a URL can hold a password and command lines are public.

# Prints pip's configuration files, the weakest first.
pip_files() {
    local folders config=~/.config
    [[ ${PIP_CONFIG_FILE:-} == /dev/null ]] && return
    IFS=: read -ra folders <<<"${XDG_CONFIG_DIRS:-/etc/xdg}"
    printf '%s\n' "${folders[@]/%//pip/pip.conf}" /etc/pip.conf
    if [[ -f ${PIP_CONFIG_FILE:-} ]]; then
        printf '%s\n' "$PIP_CONFIG_FILE"
    else
        printf '%s\n' ~/.pip/pip.conf "${XDG_CONFIG_HOME:-$config}/pip/pip.conf"
    fi
}

# Prints what `pip install` would use for the option $1, on one line.
pip_setting() {
    local variable=PIP_${1^^} file files=(/dev/null)
    variable=${variable//-/_}
    if [[ -n ${!variable:-} ]]; then
        printf '%s\n' "${!variable//$'\n'/ }"
        return
    fi
    while IFS= read -r file; do
        if [[ -f $file && -r $file ]]; then files+=("$file"); fi
    done < <(pip_files)
    awk -v wanted="$1" '
        function trim(text) { gsub(/^[ \t]+|[ \t\r]+$/, "", text); return text }
        FNR == 1 { section = key = "" }
        /^[ \t\r]*([#;]|$)/ { next }
        { match($0, /^[ \t]*/); depth = RLENGTH }
        key != "" && depth > key_depth { value[section, key] = trim(value[section, key] " " trim($0)); next }
        /^[ \t]*\[/ { section = trim($0); key = ""; next }
        match($0, /[=:]/) {
            key = tolower(trim(substr($0, 1, RSTART - 1)))
            gsub(/_/, "-", key)
            key_depth = depth
            value[section, key] = trim(substr($0, RSTART + 1))
        }
        END { print value[value["[install]", wanted] != "" ? "[install]" : "[global]", wanted] }
    ' "${files[@]}"
}

# Exports $2 as the variable $1, unless it is empty or the user has set that variable.
export_default() {
    if [[ -n $2 && -z ${!1:-} ]]; then export "$1=$2"; fi
}

# Prints pip's find-links, one a line. A folder that does not exist is left out: pip ignores it, and uv would stop.
pip_links() {
    local link links
    read -ra links <<<"$(pip_setting find-links)"
    # pip would split it, but a value that names one folder with spaces can only mean that folder.
    if [[ -d ${links[*]:-} ]]; then links=("${links[*]}"); fi
    for link in ${links[@]+"${links[@]}"}; do
        if [[ $link == \~/* ]]; then link=~/${link:2}; fi
        if [[ $link == file://* ]]; then link=$(file_url_path "$link"); fi
        if [[ $link == *://* || -e $link ]]; then printf '%s\n' "$link"; fi
    done
}

file_url_path() {
    local path=${1#file://}
    printf '%b' "${path//%/\\x}"
}

export_pip_settings() {
    local links proxy
    links=$(pip_links)
    proxy=$(pip_setting proxy)
    export_default UV_FIND_LINKS "${links//$'\n'/,}"
    export_default UV_DEFAULT_INDEX "${UV_INDEX_URL:-$(pip_setting index-url)}"
    export_default UV_EXTRA_INDEX_URL "$(pip_setting extra-index-url)"
    export_default UV_INSECURE_HOST "$(pip_setting trusted-host)"
    export_default https_proxy "${HTTPS_PROXY:-$proxy}"
    export_default http_proxy "${HTTP_PROXY:-$proxy}"
    export_default SSL_CERT_FILE "$(pip_setting cert)"
    export_default SSL_CERT_FILE "${REQUESTS_CA_BUNDLE:-${CURL_CA_BUNDLE:-}}"
    export_default SSL_CLIENT_CERT "$(pip_setting client-cert)"
    # Like pip, look in every index. The locks' hashes keep one index from replacing another's package.
    export_default UV_INDEX_STRATEGY unsafe-best-match
}

pip_has_no_index() {
    [[ $(pip_setting no-index) =~ ^(1|[Tt]rue|[Yy]es|[Oo]n)$ ]]
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    export_pip_settings
    if pip_has_no_index; then set -- "$@" --no-index; fi
    exec "$@"
fi
