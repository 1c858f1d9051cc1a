#!/usr/bin/env bash
# Installs the TensorRT runtimes that work without a GPU under DIR. The tests find them through KL_TEST_RUNTIMES=DIR.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
python=${PYTHON:-python3}

install() {  # FOLDER REQUIREMENT...
  local folder=$1 stamp
  shift
  stamp="$("$python" -c 'import sys; print(sys.implementation.cache_tag)') $*"
  [ "$(cat "$folder/installed" 2> /dev/null)" != "$stamp" ] || return 0
  rm -rf "$folder"
  if command -v uv > /dev/null; then
    uv pip install --quiet --no-deps --python "$(command -v "$python")" --target "$folder" "$@"
  else
    "$python" -m pip install --quiet --no-deps --no-compile --target "$folder" "$@"
  fi
  echo "$stamp" > "$folder/installed"
}

install "$1/lean10" tensorrt-lean-cu13-{libs,bindings}==10.16.1.11
install "$1/lean11" tensorrt-lean-cu13-{libs,bindings}==11.4.0.106
install "$1/rtx" tensorrt-rtx-cu13-{libs,bindings}==1.7.1.116
# Its builder opens itself by this name when a network has plugins, and aborts without it.
ln -sfn libtensorrt_rtx.so.1 "$1/rtx/tensorrt_rtx_libs/libtensorrt_rtx.so"
