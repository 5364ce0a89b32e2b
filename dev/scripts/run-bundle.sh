#!/usr/bin/env bash
# Runs a bundle on a machine with a GPU. dev/scripts/bundle.sh installs this as bundle/run.sh.
#
#   run.sh [STEP[@SECONDS][:ARGUMENTS]]...
#   run.sh suite 'bench@120:alloc --json'
#
# Steps: info, roundtrip, suite, examples, python, python-jax, preload, bench, peers, python-peers,
# unchanged, overlap, stress, sanitizer; by default all. Each has a time limit, and a failed step
# does not stop the rest.
# If OUT names a folder, logs and JSON files go there. The Python steps and peers run in $PYTHON, or
# else in python3, and need pytest, NumPy, PyTorch, safetensors and CuPy; python-jax needs JAX.
# One more step, packaged, runs only when named, and needs `dev/scripts/bundle.sh --packaged`.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=dev/scripts/expect-tests.sh
source "$here/expect-tests.sh" || exit
export CUDA_PINNED_REQUIRE_GPU=1

python=(env "PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 "${PYTHON:-python3}" -B)
pytest=("${python[@]}" -m pytest -q --tb=short -p no:cacheprovider)

summary=()
failed=0

# attempt NAME SECONDS COMMAND...
attempt() {
    local name=$1 limit=$2 start=$SECONDS log=/dev/null guard=() result
    shift 2
    [[ -d ${OUT:-} ]] && log=$OUT/$name.log
    # pytest fails by itself when it selects nothing.
    [[ $name =~ ^(suite|stress|sanitizer)$ ]] && guard=(expect_tests)
    echo "== $name"
    "${guard[@]}" timeout --kill-after=5 "$limit" "$@" 2>&1 | tee -a "$log"
    result=${PIPESTATUS[0]}
    case $result in
    0) result=ok ;;
    124 | 137) result="KILLED (limit $limit s)" ;;
    *) result="FAILED ($result)" ;;
    esac
    [[ $result == ok ]] || failed=1
    summary+=("$(printf '%-28s %4d s  %s' "$name" $((SECONDS - start)) "$result")")
}

(($#)) || set -- info roundtrip suite examples python python-jax preload bench peers python-peers unchanged overlap stress sanitizer
for request; do
    head=${request%%:*}
    step=${head%%@*}
    limit=
    arguments=()
    [[ $head == *@* ]] && limit=${head#*@}
    [[ $request == *:* ]] && read -ra arguments <<<"${request#*:}"
    case $step in
    info) attempt info "${limit:-30}" "$here/cuda-pinned" info "${arguments[@]}" ;;
    roundtrip) attempt roundtrip "${limit:-60}" "$here/cuda-pinned" --gpu "${arguments[@]}" ;;
    suite) attempt suite "${limit:-240}" "$here/suite" "${arguments[@]}" ;;
    bench)
        # The real data, if the bundle has it and the benchmark that takes it is to run.
        if [[ -d $here/samples && (${arguments[0]:--} == -* || " ${arguments[*]} " =~ \ (packed|beside)\ ) ]]; then
            arguments=("--set=weights_file=$here/samples/weights.bin" "--set=kv_file=$here/samples/kv.bin" "${arguments[@]}")
        fi
        attempt bench "${limit:-480}" "$here/cuda-pinned" bench "${arguments[@]}"
        ;;
    stress)
        attempt stress "${limit:-120}" env \
            CUDA_PINNED_RANDOM_OPERATIONS="${CUDA_PINNED_RANDOM_OPERATIONS:-1000000}" \
            CUDA_PINNED_RANDOM_THREADS="${CUDA_PINNED_RANDOM_THREADS:-16}" \
            "$here/suite" --exact gpu::random::usage_stays_flat "${arguments[@]}"
        ;;
    examples)
        for example in "$here"/examples/*; do
            [[ -x $example ]] || continue
            attempt "example-${example##*/}" "${limit:-60}" "$example" "${arguments[@]}"
        done
        attempt example-kv_cache-packed "${limit:-60}" "$here/examples/kv_cache" --packed "${arguments[@]}"
        ;;
    python)
        attempt python "${limit:-120}" "${pytest[@]}" "$here/python/tests" \
            --ignore "$here/python/tests/test_dlpack_jax.py" "${arguments[@]}"
        ;;
    python-jax)
        attempt python-jax "${limit:-120}" "${pytest[@]}" "$here/python/tests/test_dlpack_jax.py" "${arguments[@]}"
        ;;
    preload)
        # Its programs are linked to libcudart.so.13, which may be in a toolkit or in a wheel.
        wheel=$("${python[@]}" -c 'import nvidia.cu13 as it; print(it.__path__[0])' 2>/dev/null)
        folders=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_PATH:-/usr/local/cuda}/lib64${wheel:+:$wheel/lib}
        attempt preload "${limit:-60}" env "LD_LIBRARY_PATH=$folders" \
            "$here/preload/run.sh" "$here/python/cuda_pinned/libcuda_pinned_preload.so" "$here/preload"
        ;;
    python-peers)
        attempt python-peers "${limit:-300}" "${python[@]}" "$here/package.py" \
            --output "${OUT:-.}/python-peers.json" "${arguments[@]}"
        ;;
    unchanged | overlap)
        attempt "$step" "${limit:-210}" "${python[@]}" "$here/$step.py" \
            --output "${OUT:-.}/$step.json" "${arguments[@]}"
        ;;
    peers)
        attempt peers "${limit:-140}" "${PYTHON:-python3}" -B "$here/peers.py" \
            --rust "$here/peers-rust" --output "${OUT:-.}/peers.json" "${arguments[@]}"
        ;;
    sanitizer)
        # Calls that fail on purpose are not memory errors. A bare "fault" would match "default".
        # The tool's own memory does not stay flat, and it hangs if random threads end in turn.
        # After the 120 forks of one case, which calls no CUDA, the next two that start a process fail.
        attempt sanitizer "${limit:-600}" env CUDA_PINNED_UNDER_SANITIZER=1 CUDA_PINNED_RANDOM_THREADS=1 \
            "$(command -v compute-sanitizer || echo "${CUDA_PATH:-/usr/local/cuda}/bin/compute-sanitizer")" \
            --error-exitcode 1 --target-processes all --report-api-errors no \
            "$here/suite" --skip sim:: --skip _fault --skip ::fault --skip stays_flat \
            --skip forked_during_the_first_call "${arguments[@]}"
        ;;
    packaged)
        for program in from-packages from-git cuda-pinned; do
            attempt "packaged-$program" "${limit:-60}" "$here/packaged/$program" --gpu "${arguments[@]}"
        done
        # Nothing can be loaded, so these pass only if libcudart was linked.
        linked=(env CUDA_PINNED_LIBCUDART=/nonexistent "LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$here/packaged")
        for program in cuda-pinned-linked cuda-pinned-static downstream-sys; do
            attempt "packaged-$program" "${limit:-60}" "${linked[@]}" "$here/packaged/$program" --gpu "${arguments[@]}"
        done
        ;;
    *)
        summary+=("$step: no such step")
        failed=1
        ;;
    esac
done

echo "== summary"
printf '%s\n' "${summary[@]}"
exit "$failed"
