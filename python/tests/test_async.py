"""Moves with `async_op=True`. On a GPU a held stream goes on by itself, after `HOLD` seconds."""

import _thread
import contextlib
import copy
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cuda_pinned
import cuda_pinned.torch as cpt
import pytest
import torch
from cuda_pinned import ChangedError, OffloadedError, _native
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._tensors import Layout
from gpus import DTYPES, all_same, noise, same
from test_modules import everything, is_interrupted, trained
from test_move import CONTAINERS, VIEWS
from torch import Tensor, nn

HOLD = 0.3
KINDS = ["ordinary", "pinned", "to_cpu", "offload", "restore"]
WITH_SOURCES = KINDS[:-1]
UPLOADS = ["ordinary", "pinned", "restore"]


@pytest.fixture(autouse=True)
def _settled(gpu):
    """Loading the kernels would wait for a held stream, and so would an earlier test's garbage."""
    gc.collect()
    cpt.offload(gpu.put(noise(5000))).restore()
    cpt.to_cuda([noise(1 << 20)])
    yield
    gpu.synchronize()


def source_for(gpu, kind, values):
    if kind == "restore":
        return cpt.offload(gpu.put(values))
    return {"ordinary": Tensor.clone, "pinned": cpt.pinned}.get(kind, gpu.put)(values)


def start(kind, source):
    if kind == "restore":
        return source.restore(async_op=True)
    return {"to_cpu": cpt.to_cpu, "offload": cpt.offload}.get(kind, cpt.to_cuda)(
        source, async_op=True
    )


def arrived(gpu, pending):
    """The result, as the next kernel on the current stream would see it."""
    result = pending.wait()
    gpu.catch_up()
    return result.restore() if isinstance(result, cpt.Offloaded) else result


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def soon(condition):
    """It makes no call of the package."""
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@pytest.fixture
def made(gpu, monkeypatch):
    """Weak references to the GPU memory that the package allocates from here on."""
    memories = []

    def noting(allocate, *arguments):
        tensor = allocate(*arguments)
        if tensor.nbytes and gpu.holds(tensor):
            memories.append(memory_of(tensor))
        return tensor

    for name in ("empty", "empty_like"):
        monkeypatch.setattr(_cuda, name, partial(noting, getattr(_cuda, name)))
    return memories


@pytest.fixture
def records(gpu, monkeypatch):
    """Each address and stream that PyTorch's allocator is told of."""
    told, record = [], Tensor.record_stream
    monkeypatch.setattr(
        Tensor, "record_stream", lambda t, s: (told.append((t.data_ptr(), s)), record(t, s))
    )
    return told


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_each_dtype_and_layout_gives_the_blocking_calls_result(gpu, view):
    wholes = [noise(2, 3, 4, 5, dtype=dtype) for dtype in DTYPES[:-1]]
    wholes.append(torch.randn(2, 3, 4, 5, dtype=torch.complex128))
    for kind in WITH_SOURCES:
        sources = [view(source_for(gpu, kind, whole)) for whole in wholes]
        for whole, result in zip(wholes, arrived(gpu, start(kind, sources)), strict=True):
            assert same(result, view(whole))
            assert gpu.holds(result) == (kind != "to_cpu")
            if kind != "offload":
                assert result.stride() == view(whole).to("cpu", copy=True).stride()


@pytest.mark.parametrize("kind", WITH_SOURCES)
def test_a_move_of_several_steps_arrives_whole(gpu, kind):
    large = torch.zeros(81 << 20, dtype=torch.bfloat16)
    large[:: 1 << 19] = torch.arange(1, 163)
    values = [large, *noise(600, 7).unbind()]
    results = arrived(gpu, start(kind, [source_for(gpu, kind, one) for one in values]))
    assert len(results) == len(values) and all(map(same, results, values))


@pytest.mark.parametrize("kind", KINDS)
def test_the_call_never_waits_and_wait_blocks_only_where_it_must(gpu, kind):
    values = noise(2 << 20)
    source = source_for(gpu, kind, values)
    arrived(gpu, start(kind, source))
    with gpu.held_stream(2 * HOLD):
        started = time.monotonic()
        pending = start(kind, source)
        assert isinstance(pending, cpt.Pending) and time.monotonic() - started < HOLD
        pending.wait()
        assert (time.monotonic() - started > HOLD) == (kind not in ("pinned", "restore"))
        assert same(arrived(gpu, pending), values)


@pytest.mark.parametrize("kind", ["pinned", "to_cpu", "offload"])
def test_it_starts_after_the_streams_earlier_work(gpu, kind):
    values = noise(5000)
    source = source_for(gpu, kind, torch.zeros(5000))
    filled = gpu.put(values) if kind == "pinned" else cpt.pinned(values)
    with gpu.held_stream():
        gpu.copy_later(source, filled)
        pending = start(kind, source)
    assert same(arrived(gpu, pending), values)


@pytest.mark.parametrize("kind", KINDS)
def test_a_busy_stream_holds_up_no_other_streams_move(gpu, kind):
    values = noise(5000)
    source = source_for(gpu, kind, values)

    def overtakes():
        with gpu.held_stream(2 * HOLD):
            started, held = time.monotonic(), start(kind, source)
            with gpu.new_stream():
                assert same(arrived(gpu, start(kind, source)), values)
            took = time.monotonic() - started
            assert same(arrived(gpu, held), values)
        return took < HOLD

    # A GPU has few hardware queues, so two streams may happen to share one.
    assert any(overtakes() for _ in range(4))


@pytest.mark.parametrize("kind", UPLOADS)
def test_each_wait_orders_the_stream_that_is_current_then(gpu, kind):
    values = noise(5000)
    source = source_for(gpu, kind, values)
    with gpu.held_stream():
        pending = start(kind, source)
        first = pending.wait()
    with gpu.new_stream():
        assert arrived(gpu, pending) is first and same(first, values)


@pytest.mark.parametrize("kind", UPLOADS)
@pytest.mark.parametrize("waited_before", [False, True])
def test_a_result_is_not_reused_under_another_stream(gpu, records, kind, waited_before):
    gpu.cache_freed_memory()
    values = noise(5000)
    seen, pending = gpu.put(torch.zeros(5000)), start(kind, source_for(gpu, kind, values))
    if waited_before:
        pending.wait()
    with gpu.held_stream():
        result = pending.wait()
        gpu.copy_later(seen, result)
    assert [address for address, _ in records] == [result.data_ptr()]
    del pending, result
    others = [gpu.put(torch.zeros(5000)) for _ in range(8)]
    gpu.synchronize()
    assert same(seen, values) and not any(one.cpu().any() for one in others)


@pytest.mark.parametrize("kind", ["to_cpu", "offload"])
def test_a_module_that_leaves_is_not_reused_under_the_streams_that_ran_it(gpu, records, kind):
    model = cpt.to_cuda(nn.Linear(4, 4))
    address = model.weight.data_ptr()
    with gpu.new_stream():
        pending, streams = start(kind, model), [torch.cuda.current_stream()]
        with gpu.new_stream():
            pending.wait()
            streams.append(torch.cuda.current_stream())
    assert all((address, stream) in records for stream in streams)


def test_a_tensor_that_is_there_already_is_not_reused_under_the_stream_that_waits(gpu, records):
    on_gpu = gpu.put(torch.zeros(50))
    pending = cpt.to_cuda([on_gpu, noise(50)], async_op=True)
    with gpu.new_stream():
        arrived(gpu, pending)
        assert (on_gpu.data_ptr(), torch.cuda.current_stream()) in records


def test_a_tensor_that_is_there_already_is_ready_for_the_stream_that_waits(gpu):
    values, on_gpu = cpt.pinned(noise(5000)), gpu.put(torch.zeros(5000))
    with gpu.held_stream():
        gpu.copy_later(on_gpu, values)
        pending = cpt.to_cuda(on_gpu, async_op=True)
    assert arrived(gpu, pending) is on_gpu and same(on_gpu, values)


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_can_be_dropped_at_once(gpu, kind):
    values = noise(5000)
    source = source_for(gpu, kind, values)
    memory = memory_of(source) if kind != "restore" else None
    with gpu.held_stream():
        pending = start(kind, source)
        del source
    _others = [source_for(gpu, kind, torch.zeros(5000)) for _ in range(4)]
    assert same(arrived(gpu, pending), values)
    assert memory is None or soon(lambda: memory() is None)


@pytest.mark.parametrize("kind", ["to_cpu", "offload"])
def test_a_graph_that_saved_a_handle_is_freed_without_a_backward_pass(gpu, kind):
    with torch.autograd.graph.saved_tensors_hooks(partial(start, kind), cpt.Pending.wait):
        output = gpu.put(torch.ones(5000)).add_(gpu.put(torch.ones(1)).requires_grad_()).exp_()
    memory = memory_of(output)
    del output
    assert soon(lambda: memory() is None)


def test_a_pinned_source_outlives_wait_and_the_result_does_not(gpu):
    gpu.cache_freed_memory()
    source = cpt.pinned(noise(5000))
    with gpu.held_stream(2 * HOLD):
        result = cpt.to_cuda(source, async_op=True).wait()
        host, device = memory_of(source), memory_of(result)
        del source, result
        assert device() is None and host() is not None
    assert soon(lambda: host() is None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropped_handle_keeps_what_is_in_flight_and_then_gives_all_back(gpu, made, kind):
    source = source_for(gpu, kind, noise(2 << 20))
    made[:] = [] if kind == "restore" else [memory_of(source)]
    with gpu.held_stream(2 * HOLD):
        started = time.monotonic()
        start(kind, source)
        del source
        assert time.monotonic() - started < HOLD and made
        if kind in ("pinned", "restore"):
            assert all(memory() is not None for memory in made)
    assert soon(lambda: all(memory() is None for memory in made))


@pytest.mark.parametrize("kind", ["to_cpu", "offload"])
def test_a_handle_that_is_dropped_late_gives_its_pinned_memory_back(gpu, kind):
    source, used = gpu.put(noise(2 << 20)), cuda_pinned.memory_stats().used
    pending = start(kind, source)
    assert soon(lambda: cuda_pinned.memory_stats().used > used + (4 << 20))
    del pending
    assert soon(lambda: cuda_pinned.memory_stats().used <= used)


@pytest.mark.parametrize("kind", WITH_SOURCES)
def test_a_changed_source_raises_each_time_and_keeps_no_memory(gpu, made, kind):
    source = source_for(gpu, kind, torch.ones(5000))
    made[:] = [memory_of(source)]
    with gpu.held_stream():
        pending = start(kind, [source])
        source[:9].add_(1)
        del source
        for _ in range(2):
            with pytest.raises(ChangedError, match="clone"):
                pending.wait()
    assert soon(lambda: all(memory() is None for memory in made))


def test_a_failed_handle_does_not_keep_the_frames_of_its_caller(gpu, made):
    def step():
        local = cpt.to_cuda([noise(50)])[0]
        handles.append(cpt.to_cpu(local, async_op=True))
        local.add_(1)
        handles[0].wait()

    handles = []
    with contextlib.suppress(ChangedError):
        step()
    assert made and soon(lambda: all(memory() is None for memory in made))
    with pytest.raises(ChangedError):
        handles[0].wait()


@pytest.mark.parametrize("kind", ["ordinary", "to_cpu", "offload"])
def test_a_fused_step_counts_as_a_change_of_what_it_writes(gpu, kind):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    model = model if kind == "ordinary" else cpt.to_cuda(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for weight in model[0].parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    written = [model[0], model[0].weight.detach()[1:]]
    if kind == "ordinary":
        written.append(optimizer.state[model[0].bias]["exp_avg"])
    handles = [start(kind, source) for source in written]
    frozen = start(kind, model[1].state_dict())
    optimizer.step()
    for pending in handles:
        with pytest.raises(ChangedError):
            pending.wait()
    frozen.wait()


CHANGES = {
    "in place": lambda model: model.weight.detach().add_(1),
    "data": lambda model: setattr(model.weight, "data", model.bias.data),
    "parameter": lambda model: setattr(model, "weight", model.bias),
    "gradient": lambda model: setattr(model.bias, "grad", model.bias.detach()),
}


@pytest.mark.parametrize("kind", ["ordinary", "to_cpu", "offload"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_module_raises_and_stays_where_it_is(gpu, kind, change):
    model = nn.Linear(4, 4) if kind == "ordinary" else cpt.to_cuda(nn.Linear(4, 4))
    pending = start(kind, model)
    change(model)
    before = [one.data_ptr() for one in model.parameters()]
    with pytest.raises(ChangedError):
        pending.wait()
    assert [one.data_ptr() for one in model.parameters()] == before


def test_a_module_cannot_leave_twice(gpu):
    model = cpt.to_cuda(trained())
    expected = cpt.to_cpu(everything(model))
    first, second = (cpt.offload(model, async_op=True) for _ in range(2))
    away = first.wait()
    with pytest.raises(ChangedError):
        second.wait()
    assert all_same(everything(away.restore()), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("modes", [(True, True), (True, False), (False, True)])
def test_inference_mode_may_be_on_for_the_call_or_the_wait(gpu, kind, modes):
    values = noise(50)
    with torch.inference_mode(modes[0]):
        pending = start(kind, source_for(gpu, kind, values))
    with torch.inference_mode(modes[1]):
        result = arrived(gpu, pending)
    assert same(result, values)
    assert kind == "offload" or result.is_inference() == modes[0]


@pytest.mark.parametrize("kind", WITH_SOURCES)
def test_containers_are_read_at_the_call_and_ties_are_kept(gpu, kind):
    values = noise(30, 20)
    source = source_for(gpu, kind, values)
    data = {"all": [source, source.detach().T, source], "name": "a"}
    data["others"] = [make(source) for make, _ in CONTAINERS.values()]
    pending = start(kind, data)
    data["all"].clear()
    data.clear()
    result = arrived(gpu, pending)
    one, turned, again = result["all"]
    assert one is again and turned.data_ptr() == one.data_ptr() and result["name"] == "a"
    assert same(one, values) and same(turned, values.T)
    for (_, get), other in zip(CONTAINERS.values(), result["others"], strict=True):
        assert get(other) is one


def test_gradients_flow_back_as_the_mode_was_at_the_call(gpu):
    weight = nn.Parameter(torch.arange(4.0))
    pending = cpt.to_cpu(cpt.to_cuda(weight, async_op=True).wait(), async_op=True)
    with torch.no_grad():
        back, detached = pending.wait(), cpt.to_cuda(weight, async_op=True)
    (back * back).sum().backward()
    assert weight.grad.tolist() == [0, 2, 4, 6]
    assert not arrived(gpu, detached).requires_grad


def test_modules_change_only_in_wait(gpu):
    model = trained()
    expected, weight = copy.deepcopy(everything(model)), model[0].weight

    def is_on_gpu():
        (place,) = {gpu.holds(one) for one in everything(model).values()}
        assert all_same(everything(model), expected) and model[2].weight is weight
        return place

    pending = cpt.to_cuda(model, async_op=True)
    assert not is_on_gpu() and arrived(gpu, pending) is model and is_on_gpu()

    memories, leaving = list(map(memory_of, everything(model).values())), start("offload", model)
    assert is_on_gpu()
    away = leaving.wait()
    assert leaving.wait() is away and pending.wait() is model
    assert all(memory() is None for memory in memories)

    pending = away.restore(async_op=True)
    with pytest.raises(OffloadedError):
        model.state_dict()
    assert arrived(gpu, pending) is model and is_on_gpu()

    pending = cpt.to_cpu(model, async_op=True)
    assert is_on_gpu() and pending.wait() is model and not is_on_gpu()
    assert gpu.is_pinned(weight) and weight.is_leaf and not weight.is_inference()


@pytest.mark.parametrize("move", [cpt.to_cuda, cpt.to_cpu])
def test_an_offloaded_module_is_brought_back_in_wait(gpu, move):
    model = cpt.to_cuda(trained())
    expected = cpt.to_cpu(everything(model))
    cpt.offload(model)
    with gpu.held_stream():
        pending = move(model, async_op=True)
    with pytest.raises(OffloadedError):
        model.state_dict()
    assert all_same(everything(arrived(gpu, pending)), expected)
    assert (gpu.holds if move is cpt.to_cuda else gpu.is_pinned)(model[0].weight)


def test_modules_that_left_together_are_restored_once(gpu, made):
    layers = cpt.to_cuda([nn.Linear(4, 4, bias=False) for _ in range(5)])
    cpt.offload(layers)
    made.clear()
    arrived(gpu, cpt.to_cuda(layers, async_op=True))
    assert len(made) == len(layers)


def test_two_restores_of_a_module_are_both_ready_for_their_streams(gpu):
    gpu.cache_freed_memory()
    model = cpt.to_cuda(trained())
    expected, away = cpt.to_cpu(everything(model)), cpt.offload(model)
    early = away.restore(async_op=True)
    with gpu.held_stream():
        away.restore(async_op=True).wait()
    address = model[0].weight.data_ptr()
    assert all_same(everything(arrived(gpu, early)), expected)
    assert model[0].weight.data_ptr() == address


def test_threads_can_wait_for_restores_of_one_module_at_once(gpu, monkeypatch):
    gpu.cache_freed_memory()
    model = cpt.to_cuda(trained())
    expected, away = cpt.to_cpu(everything(model)), cpt.offload(model)
    handles, over = [away.restore(async_op=True) for _ in range(4)], Layout.over
    monkeypatch.setattr(Layout, "over", lambda *both: time.sleep(0.002) or over(*both))
    with ThreadPoolExecutor(8) as threads:
        assert all(one is model for one in threads.map(cpt.Pending.wait, 2 * handles))
    gpu.catch_up()
    assert all_same(everything(model), expected)


def test_results_on_the_host_are_pinned_and_wait_empties_the_quarantine(gpu, request):
    values = [noise(1 << 18), noise(1 << 18)]
    sources = [gpu.put(one) for one in values]
    cuda_pinned.trim()
    first, second = cpt.to_cpu(sources, async_op=True).wait()
    assert gpu.is_pinned(first) and first.untyped_storage().nbytes() == first.nbytes
    del first
    assert cuda_pinned.memory_stats().quarantined == second.nbytes

    request.addfinalizer(partial(cuda_pinned.set_quarantine_limit, 1 << 30))
    cuda_pinned.set_quarantine_limit(second.nbytes)
    pending = cpt.to_cpu(sources, async_op=True)
    assert cuda_pinned.memory_stats().quarantined == second.nbytes
    assert all(map(same, pending.wait(), values)) and same(second, values[1])
    assert cuda_pinned.memory_stats().quarantined == 0


class Refused:
    """A move for which the pool had no room."""

    def results(self):
        raise cuda_pinned.OutOfMemoryError("on purpose")


@pytest.mark.parametrize(
    ("kind", "name"), [("to_cpu", "start_download"), ("offload", "start_pack")]
)
def test_a_failure_arrives_at_each_wait_and_changes_no_module(gpu, monkeypatch, kind, name):
    model = cpt.to_cuda(trained())
    monkeypatch.setattr(_native, name, lambda *_: Refused())
    pending, errors = start(kind, model), []
    for _ in range(2):
        with pytest.raises(MemoryError) as raised:
            pending.wait()
        errors.append(repr(raised.value))
    assert errors[0] == errors[1] and all(map(gpu.holds, everything(model).values()))


def test_a_download_that_found_the_pool_full_runs_again_without_the_quarantine(gpu, monkeypatch):
    values = noise(50)
    cpt.empty(50)
    with monkeypatch.context() as patch:
        patch.setattr(_native, "start_download", lambda *_: Refused())
        pending = cpt.to_cpu(gpu.put(values), async_op=True)
    assert same(pending.wait(), values) and cuda_pinned.memory_stats().quarantined == 0


def test_misuse_raises_at_the_call(gpu):
    for call in (cpt.to_cuda, cpt.to_cpu, cpt.offload):
        with pytest.raises(TypeError, match="cannot look into"):
            call(iter([]), async_op=True)
    for call in (cpt.to_cuda, cpt.to_cpu):
        with pytest.raises(cuda_pinned.ArgumentError, match="progress"):
            call(noise(3), progress=print, async_op=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_capture_is_refused_and_spoils_nothing(gpu, kind):
    values = noise(50)
    source = source_for(gpu, kind, values)
    pending = start(kind, source)
    with gpu.capture():
        for call in (partial(start, kind, source), pending.wait):
            with pytest.raises(cuda_pinned.CaptureError):
                call()
    assert same(arrived(gpu, pending), values)


@pytest.mark.parametrize("kind", ["ordinary", "to_cpu", "offload"])
def test_ctrl_c_stops_a_wait_that_blocks(gpu, kind):
    values = noise(5000)
    source = source_for(gpu, kind, values)
    with gpu.held_stream(3 * HOLD):
        started, pending = time.monotonic(), start(kind, source)
        threading.Timer(0.1, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            pending.wait()
        assert time.monotonic() - started < 2 * HOLD
        assert same(arrived(gpu, pending), values)


@pytest.mark.parametrize("kind", ["ordinary", "to_cpu", "offload", "restore"])
def test_ctrl_c_at_any_line_of_wait_loses_nothing(gpu, kind):
    values = torch.randn(2, 2)
    files = ("_offload.py", "_modules.py", "_pending.py", "_started.py", "_plan.py")
    for line in itertools.count():
        model = nn.ParameterList([values.clone() if kind == "ordinary" else gpu.put(values)])
        model.register_buffer("tied", model[0].detach().view(4))
        pending = start(kind, cpt.offload(model) if kind == "restore" else model)
        if not is_interrupted(line, pending.wait, files):
            break
        assert arrived(gpu, pending) is model and type(model[0]) is nn.Parameter
        assert same(model[0], values) and model.tied.data_ptr() == model[0].data_ptr()
        assert gpu.holds(model[0]) == (kind != "to_cpu")
    assert line > 30 and arrived(gpu, pending) is model


def test_tensors_that_are_left_to_pytorch_move_in_wait(torch_cuda, gpu):
    sparse, dense = torch.eye(3).to_sparse(), noise(3)
    up = cpt.to_cuda([sparse, dense], async_op=True).wait()
    assert up[0].is_cuda and up[0].is_sparse
    down = cpt.to_cpu(up, async_op=True).wait()
    assert same(down[0].to_dense(), torch.eye(3)) and same(down[1], dense)


def test_a_lazy_module_moves_before_it_has_weights(gpu):
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(4))
    for move in (cpt.to_cuda, cpt.to_cpu):
        assert arrived(gpu, move(model, async_op=True)) is model
        assert gpu.holds(model[0].weight) == (move is cpt.to_cuda)


def test_a_subclass_is_left_to_pytorch_and_is_watched(gpu):
    class Marked(Tensor):
        pass

    marked, values = gpu.put(torch.ones(3)).as_subclass(Marked), noise(3)
    first, second = (cpt.to_cpu((marked, gpu.put(values)), async_op=True) for _ in range(2))
    moved, plain = first.wait()
    assert type(moved) is Marked and moved.tolist() == [1, 1, 1] and same(plain, values)
    marked.add_(1)
    with pytest.raises(ChangedError):
        second.wait()


def test_a_fork_and_the_exit_are_quiet_with_moves_pending(has_gpu, run_script):
    run_script(f"""
import os, pytest, cuda_pinned, gpus
from test_async import KINDS, arrived, noise, same, source_for, start

gpu = gpus.RealGpu() if {has_gpu} else gpus.SimulatedGpu(pytest.MonkeyPatch())
values = noise(5000)
sources = [source_for(gpu, kind, values) for kind in KINDS]
with gpu.held_stream():
    moves = list(map(start, KINDS, sources))
    list(map(start, KINDS, sources))
    if not (child := os.fork()):
        while moves:
            with pytest.raises(cuda_pinned.UnavailableError):
                moves.pop().wait()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert all(same(arrived(gpu, move), values) for move in moves)
with gpu.held_stream():
    moves = list(map(start, KINDS, sources))
    list(map(start, KINDS, sources))
""")
