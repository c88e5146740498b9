#!/bin/sh
# Installs the checkout that `ray up` copied to ~/raydp-src into ~/raydp-env, at the pinned versions.
# Usage: install.sh [tpu]
set -eu
source=$HOME/raydp-src
env=$HOME/raydp-env
pins=$source/constraints${1:+-xla}.txt
package=$source${1:+[$1]}

if [ ! -x "$env/bin/pip" ]; then
  python=
  for name in python3.13 python3.12 python3.11 python3; do
    "$name" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && python=$name
  done
  [ -n "$python" ] || { echo "raydp needs Python 3.11 or later, with venv, on $(hostname)." >&2; exit 1; }
  "$python" -m venv "$env"
  # If the machine's own Python already has every pinned package, reuse those packages and download nothing.
  if "$python" -m pip install -q --dry-run --no-index --no-build-isolation -c "$pins" "$package" 2>/dev/null; then
    "$env/bin/pip" uninstall -qy setuptools  # venv's own setuptools would hide the machine's version
    where='import sys, sysconfig; print(sysconfig.get_path(sys.argv[1]))'
    "$python" -c "$where" purelib >"$("$env/bin/python" -c "$where" purelib)/machine.pth"
    sed "1s|.*|#!$env/bin/python|" "$("$python" -c "$where" scripts)/ray" >"$env/bin/ray"
    chmod +x "$env/bin/ray"
  fi
fi
"$env/bin/pip" install -q --no-index --no-build-isolation -c "$pins" "$package" 2>/dev/null ||
  "$env/bin/pip" install -q -c "$pins" "$package"

# `ray up`, `ray exec` and `ray down` run their commands in a login shell, so ~/.bashrc must put raydp on PATH.
line='export PATH="$HOME/raydp-env/bin:$PATH" RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/'
grep -qsxF "$line" "$HOME/.bashrc" || echo "$line" >>"$HOME/.bashrc"

if [ "$(df -Pk /dev/shm | awk 'NR == 2 { print $2 }')" -lt 2097152 ]; then
  sudo -n mount -o remount,size=50% /dev/shm || echo "/dev/shm is under 2 GiB on $(hostname). NCCL may need more." >&2
fi
