# shellcheck shell=bash
# Gets uv and Python on a machine that may have neither. Needs pip_settings.sh.

uv_version=0.13.15
uv_header_offset=2281 # Where the program is in both wheels: zipfile's ZipInfo.header_offset.
python_versions='>=3.11,<3.15' # Those that the locked PyTorch has wheels for.

say() {
    printf '%s\n' "$*" >&2
}

fail() {
    say "$1"
    say "Fix: $2"
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

without_credentials() {
    sed -E 's#://[^/[:space:]]+@#://#g'
}

# Copies the URL or path $1 to the file $2. The URL goes through a pipe, because it can hold a password.
fetch() {
    local url=$1 certificates=${SSL_CERT_FILE:-} client=${SSL_CLIENT_CERT:-} host=${1#*://} insecure=
    host=${host%%/*}
    host=${host##*@}
    if [[ " ${UV_INSECURE_HOST:-} " == *" $host "* || " ${UV_INSECURE_HOST:-} " == *" ${host%:*} "* ]]; then
        insecure=yes
    fi
    if [[ $url == file://* ]]; then url=$(file_url_path "$url"); fi
    if [[ $url != *://* ]]; then
        if [[ -d $url ]]; then url=$url/index.html; fi
        [[ -f $url ]] && cp "$url" "$2"
    elif has curl; then
        curl --config - --output "$2" --fail --silent --show-error --location --globoff --netrc-optional \
            --connect-timeout 20 --max-time 900 --retry 2 ${insecure:+--insecure} \
            ${certificates:+--cacert "$certificates"} ${client:+--cert "$client"} <<<"url = \"$url\""
    elif has wget; then
        timeout --foreground 900 wget --input-file - --output-document "$2" --no-verbose --no-hsts \
            --timeout 20 --tries 3 ${insecure:+--no-check-certificate} \
            ${certificates:+--ca-certificate "$certificates"} ${client:+--certificate "$client"} <<<"$url"
    else
        timeout --foreground 900 python3 -I "${BASH_SOURCE[0]%/*}/fetch.py" "$2" <<<"$url"
    fi
}

# Copies the file named $2 that the web page $1 links to, to the file $3.
fetch_linked() {
    local page=$1 link origin
    fetch "$page" "$3" || return
    link=$(grep -oE "href=[\"'][^\"'#]*$2" "$3" | sed -n '1s/^href=.//p') || return
    origin=${page#*://}
    origin=${origin%%/*}
    case $link in
    # The index's password also opens its files, but goes to no other host.
    "${page%%://*}://${origin##*@}/"*) link=${page%%://*}://$origin/${link#*://*/} ;;
    *://*) ;;
    //*) link=${page%%://*}:$link ;;
    /*) link=${page%%://*}://$origin$link ;;
    *) link=${page%/*}/$link ;;
    esac
    fetch "$link" "$3"
}

# Copies the wheel $1 of uv, with the checksum $2, to the file $3, from the first place that pip would find it.
fetch_uv_wheel() {
    local place links indexes places=()
    IFS=, read -ra links <<<"${UV_FIND_LINKS:-}"
    read -ra indexes <<<"${UV_EXTRA_INDEX_URL:-} ${UV_DEFAULT_INDEX:-https://pypi.org/simple}"
    if ! pip_has_no_index; then
        for place in "${indexes[@]}"; do places+=("${place%/}/uv/"); done
    fi
    for place in ${links[@]+"${links[@]}"} ${places[@]+"${places[@]}"}; do
        if [[ -d $place ]]; then fetch "$place/$1" "$3"; else fetch_linked "$place" "$1" "$3"; fi || {
            say "Not available from $place"
            continue
        }
        [[ $(sha256sum <"$3") == "$2 "* ]] && return
        say "The file from $place does not have the pinned checksum."
    done
    return 1
}

# Prints the member of the zip file $1 whose header is at byte $2. Stock machines have gzip but often no unzip,
# and both formats hold the same deflate stream, checksum and length.
unzip_member() {
    local size name extra
    bytes() { dd if="$1" iflag=skip_bytes,count_bytes bs=1M skip="$2" count="$3" status=none; }
    read -r size <<<"$(od -An -tu4 -j $(($2 + 18)) -N4 "$1")"
    read -r name extra <<<"$(od -An -tu2 -j $(($2 + 26)) -N4 "$1")"
    {
        printf '\37\213\10\0\0\0\0\0\0\3'
        bytes "$1" $(($2 + 30 + name + extra)) "$size"
        bytes "$1" $(($2 + 14)) 4
        bytes "$1" $(($2 + 22)) 4
    } | gzip -d
}

# Prints the path of the pinned uv, installed first in the state folder $1 if need be.
ensure_uv() (
    uv=$1/tools/uv-$uv_version
    case $(uname -sm) in
    "Linux x86_64")
        wheel=uv-$uv_version-py3-none-manylinux2014_x86_64.manylinux_2_17_x86_64.whl
        sha256=58264a947daa2a6da71cd7d63542c0cb3369e70aec905fa13d936d7c67c93b28
        ;;
    "Linux aarch64")
        wheel=uv-$uv_version-py3-none-manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64.whl
        sha256=90cdd39dec3db716a6cfcc3b90747c380c47ec5b5996f3c68df472f58ec34e77
        ;;
    *) fail "This machine is $(uname -sm)." "Use Linux on x86_64 or aarch64." ;;
    esac
    if [[ ! -x $uv ]]; then
        say "Getting uv $uv_version"
        mkdir -p "$1/tools" || exit
        scratch=$(mktemp -d "$1/tools/.uv.XXXXXX") || exit
        trap 'rm -rf "$scratch"' EXIT
        if ! fetch_uv_wheel "$wheel" "$sha256" "$scratch/wheel" 2>"$scratch/log"; then
            without_credentials <"$scratch/log" >&2
            has curl || has wget || has python3 ||
                fail "Cannot download uv: there is no curl, wget or python3." "Install one of them."
            fail "Cannot get $wheel." "Check the network, or set PIP_INDEX_URL to a mirror of PyPI, or put that \
file in a folder and set PIP_FIND_LINKS to it."
        fi
        unzip_member "$scratch/wheel" "$uv_header_offset" >"$scratch/uv" ||
            fail "Cannot unpack uv into $1." "Check that gzip is installed and that the disk has room."
        # The rename is atomic, so launches that race here both end with a whole program.
        chmod 755 "$scratch/uv" && mv -f "$scratch/uv" "$uv" || exit
    fi
    printf '%s\n' "$uv"
)

# Prints the path of a Python that fits. Where the machine has none, the uv $2 installs one in the state folder $1.
ensure_python() (
    uv=$2
    export UV_PYTHON_INSTALL_DIR=$1/tools/python
    find_python() {
        timeout --foreground 60 "$uv" python find --no-config --no-project --system --python-preference system \
            "$python_versions" 2>/dev/null
    }
    if [[ -n ${APPLIANCE_PYTHON:-} ]]; then
        "$APPLIANCE_PYTHON" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null ||
            fail "APPLIANCE_PYTHON is $APPLIANCE_PYTHON, which is not a Python $python_versions." \
                "Set it to one, or unset it."
        printf '%s\n' "$APPLIANCE_PYTHON"
    # The distribution's Python comes first: unlike an activated environment, it will still be there tomorrow.
    elif ! PATH=/usr/bin:$PATH find_python; then
        say "This machine has no Python $python_versions. Getting Python 3.12"
        timeout --foreground 1800 "$uv" python install --no-config --no-bin 3.12 2>&1 | without_credentials >&2
        find_python || fail "Cannot download Python." "Install Python $python_versions and put it on PATH or in \
APPLIANCE_PYTHON, or set UV_PYTHON_INSTALL_MIRROR to a mirror of python-build-standalone."
    fi
)
