#!/usr/bin/env bash
# Installs the committed tree in every supported way, outside the checkout. Each step has a fresh environment.
#
# 1. It builds a source distribution, and a wheel from that, and looks for `py.typed` in both packages.
# 2. It installs that one wheel with uv beside the oldest and the newest torch, and runs the self-check, the demo and the op
#    tests on each.
# 3. It installs the wheel with the newest pip, which must leave the installed torch alone, and runs the demo.
# 4. It installs the source distribution and `git+file://…`, each with pip and with uv and without the CUDA module. The
#    self-check must say so, and the demo must run.
# 5. It installs with no compiler. That must fail under `FASTKERNELS_NATIVE=1`. Otherwise the first call and the self-check
#    must give the remedy, and the demo must run.
#
# DEMO_OPTIONS="--steps 5 --episodes 2" shortens its eight demos.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
oldest=${OLDEST_TORCH:-torch==2.9.* torchvision==0.24.*}
newest=${NEWEST_TORCH:-torch torchvision}
set -f  # the requirements above are split into words, but are not file patterns

step() { printf '\n== %s\n' "$*"; }
fresh() { rm -rf env && tools/bin/uv venv --quiet --seed --python tools/bin/python env; }
with_uv() { tools/bin/uv pip install --quiet --python env/bin/python "$@"; }
with_pip() {  # uv's cache supplies torch, so that each environment is fresh and still quick
  with_uv $oldest
  env/bin/python -m pip install --quiet --upgrade pip
  env/bin/python -m pip install --quiet "$@"
  env/bin/python -c "import torch; assert torch.__version__.startswith('2.9'), 'pip replaced torch'"
}
demo() { env/bin/url-models demo ${DEMO_OPTIONS:-} 2>demo.log | grep "Mean, all" || { cat demo.log; false; }; }
works() {
  env/bin/python -m fastkernels | tee report
  grep -q "$1" report
  demo
}

python3 -m venv tools
tools/bin/pip install --quiet build uv
git clone --quiet "$repository" clone

step "A source distribution, and a wheel from it"
tools/bin/python -m build clone --outdir dist >build.log 2>&1 || { cat build.log; false; }
wheel=$(find "$PWD/dist" -name '*.whl') sdist=$(find "$PWD/dist" -name '*.tar.gz')
for package in fastkernels url_models; do python3 -m zipfile --list "$wheel" | grep "$package/py.typed"; done

for torch in "$oldest" "$newest"; do
  step "The wheel with uv, and the op tests, on $torch"
  fresh
  with_uv $torch "$wheel[test]"
  works "self-check passed"
  rm -rf suite && mkdir suite && cp -r clone/tests clone/csrc clone/pyproject.toml suite
  (cd suite && ../env/bin/python -m pytest -q --slow --tb=short --show-capture=no tests/kernels)
done

step "The wheel with pip"
fresh
with_pip "$wheel"
works "self-check passed"

export FASTKERNELS_CUDA=0
for source in "$sdist" "git+file://$repository"; do
  for installer in with_pip with_uv; do
    step "$source $installer, without nvcc"
    fresh
    $installer "$source"
    works "CUDA module was not built"
  done
done

step "Without a C++ compiler"
export CXX=no-such-compiler
fresh
with_uv $oldest
if FASTKERNELS_NATIVE=1 env/bin/python -m pip install --quiet "$sdist" 2>refusal; then false; fi
grep "no C++ compiler" refusal
with_pip "$sdist"
if env/bin/python -m fastkernels >report; then false; fi
grep "install a C++17 compiler" report
env/bin/python -c "import torch, fastkernels as fk; assert fk.cka(torch.eye(4), torch.eye(4)) > 0.99" 2>warning
grep "install a C++17 compiler" warning
demo
step "Passed"
