"""Recording on CUDA: on a card, or on the null GPU."""

import os

import pytest
import torch

import truestep
from tests.running import PREAMBLE, record
from truestep.capture import session

pytestmark = pytest.mark.cuda

ON_CUDA = (
    PREAMBLE
    + """\
model.cuda()
x, y = x.cuda(), y.cuda()
learn(x, y)
def gpu(ms): torch.cuda._sleep(int(ms * 1.7e6))
def true_ms(work):
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000
ten = min(true_ms(lambda: gpu(10)) for _ in range(3))
"""
)
GRAPH = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x.add_(0)
for batch in DataLoader(range(60)):  # train
    graph.replay()
    time.sleep(0.001)
"""


@pytest.mark.retry("the stall's share of a real step is sampled")
def test_a_stall_that_holds_a_save_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_SAVE_EVERY", 200_000_000)
    body = """
        for step in range(140):  # train
            learn(x, y)
            if step % 35 == 30:
                time.sleep(0.4)  # stall
            time.sleep(0.002)
        """
    run = record(tmp_path, body, ON_CUDA)
    loop = run.loop("train")
    assert run.share("stall") * loop.step_ms == pytest.approx(4 * 400 / 140, rel=0.35)


@pytest.mark.retry("the step time is compared with the script's stopwatch")
@pytest.mark.parametrize(
    "work",
    [
        "with torch.cuda.stream(side): gpu(10); model(x)",
        "model(x)\n    with torch.cuda.stream(side): gpu(10)",
        "with torch.cuda.stream(torch.cuda.Stream()): model(x)\n    gpu(10)",
        "with side: gpu(10); model(x)",
        "with torch.Stream(side.stream_id, side.device_index, side.device_type): gpu(10); model(x)",
    ],
)
def test_work_on_another_stream_is_part_of_the_step(tmp_path, work):
    if work.startswith(("with side", "with torch.Stream")) and not hasattr(torch.cuda.Stream, "__enter__"):
        pytest.skip("a stream is no context manager in this torch")
    body = f"""
side = torch.cuda.Stream()
for batch in DataLoader(range(60)):  # test
    {work}
torch.cuda.synchronize()
"""
    run = record(tmp_path, body, ON_CUDA)
    assert run.loop("test").step_ms == pytest.approx(run.variables["ten"], rel=0.2)


@pytest.mark.parametrize("version", ["11.8", "12.4"])
def test_no_window_is_taken_over_graphs_on_old_cuda(tmp_path, monkeypatch, version):
    monkeypatch.setattr(torch.version, "cuda", version)
    run = record(tmp_path, GRAPH, ON_CUDA)
    assert not (run.folder / "windows").exists()
    assert run.counts() == {run.script.where("train"): 60}
    assert any(f"hang on CUDA {version}" in warning for warning in run.report.warnings)


def test_a_graph_that_is_older_than_the_recording_counts_too(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "11.8")
    graph, zeros = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        zeros.add_(0)
    monkeypatch.setattr(torch, "old_graph", graph, raising=False)
    run = record(tmp_path, "for batch in DataLoader(range(60)):\n    torch.old_graph.replay()")
    assert not (run.folder / "windows").exists()


def test_graphs_get_windows_on_new_cuda(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    assert record(tmp_path, GRAPH, ON_CUDA).loop("train").windows


def test_recording_a_graph_is_not_compiling(tmp_path):
    """Inductor cannot run without a card, so the script calls dynamo's callbacks as it would."""
    trigger = getattr(pytest.importorskip("torch._dynamo.callback"), "CallbackTrigger", None)
    if trigger is None:
        pytest.skip("this torch calls no callback as it records a graph")
    body = """
        from torch._dynamo.callback import CallbackTrigger, callback_handler
        for step, batch in enumerate(DataLoader(range(20))):  # train
            learn(x, y)
            trigger = CallbackTrigger.CUDAGRAPH_RECORDING if step else CallbackTrigger.LAZY_BACKWARD
            with callback_handler.install_callbacks(trigger, "0/0"):
                time.sleep(0.002)
        """
    assert record(tmp_path, body, ON_CUDA).loop("train").record.compiles == 1


def test_a_capture_on_another_thread_is_not_spoiled(tmp_path):
    body = """
        import threading
        begun, ended, captured = threading.Event(), threading.Event(), []
        def capture():
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                x.add_(0)
                begun.set()
                ended.wait()
            captured.append(True)
        thread = threading.Thread(target=capture)
        for step in DataLoader(range(10), collate_fn=max):
            if step == 7:
                thread.start()
                begun.wait()
        ended.set()
        thread.join()
        """
    assert record(tmp_path, body, ON_CUDA).variables["captured"]


@pytest.mark.parametrize("then", ["pass", "break"])
def test_an_error_that_cuda_tells_us_of_reaches_the_program(tmp_path, monkeypatch, then):
    """After a `break`, the query is made in the iterator's finalizer, where nothing can be raised."""

    def query(event):
        if os.environ.pop("PLANTED_FAULT", None):
            raise torch.distributed.DistBackendError("NCCL error: remote process exited")
        return plain(event)

    plain = torch.cuda.Event.query
    monkeypatch.setattr(torch.cuda.Event, "query", query)
    body = f"""
        import os
        try:
            for epoch in range(2):
                for step in DataLoader(range(24), collate_fn=max):
                    learn(x, y)
                    if step == 20:
                        os.environ["PLANTED_FAULT"] = "1"
                        {then}
        except torch.distributed.DistBackendError as error:
            caught = epoch, str(error)
        """
    run = record(tmp_path, body, ON_CUDA)
    epoch, message = run.variables["caught"]  # a sample may raise it before the next epoch has begun
    assert epoch <= (then == "break") and message == "NCCL error: remote process exited"
    assert sum(run.counts().values()) >= 15
    assert any("error on the GPU: NCCL error" in warning for warning in run.report.warnings)


@pytest.mark.null_gpu
@pytest.mark.parametrize("where", ["in the loop", "as the block ends"])
def test_a_profile_block_raises_the_device_error_that_it_met(monkeypatch, where):
    weights, steps = torch.nn.Linear(8, 1).cuda(), 0
    with pytest.raises(RuntimeError, match="unspecified launch failure"), truestep.profile() as run:
        for steps in range(1, 25):
            weights(torch.ones(8, device="cuda")).backward()
            if steps == (20 if where == "in the loop" else 24):
                monkeypatch.setenv("NULL_GPU_FAULT", "once")
    assert steps == (21 if where == "in the loop" else 24)
    assert "error on the GPU" in str(run.report)


def test_streams_can_be_chosen_in_compiled_code(tmp_path):
    body = """
        side = torch.cuda.Stream()
        @torch.compile(backend="eager", fullgraph=True)
        def twice(x):
            with torch.cuda.stream(side):
                return x * 2
        for batch in DataLoader(range(6)):  # test
            twice(x)
        """
    assert record(tmp_path, body, ON_CUDA).loop("test").record.compiles == 1
