"""The null GPU does what the tests that stand on it assume."""

import time

import pytest
import torch

from tests.null_gpu import sleep
from tests.null_gpu.helpers import device_events, in_new_process

pytestmark = [pytest.mark.cuda, pytest.mark.null_gpu]


@pytest.fixture(autouse=True)
def _idle():
    torch.cuda.synchronize()


def test_a_launch_returns_at_once_and_a_read_back_waits():
    value, began = torch.arange(3.0).cuda(), time.perf_counter()
    sleep(300)
    assert not torch.cuda.current_stream().query()
    assert value.tolist() == [0, 1, 2]
    assert time.perf_counter() - began > 0.3


def test_streams_run_apart_until_one_waits_for_another():
    side = torch.cuda.Stream()
    sleep(300)
    assert side.query()
    side.wait_stream(torch.cuda.current_stream())
    assert not side.query()


def test_launches_block_once_the_queue_is_full():
    sleep(500)
    first_ended = torch.cuda.current_stream().record_event()
    for _ in range(1020):
        sleep(0)
    assert not first_ended.query()
    sleep(0)
    assert first_ended.query()


@pytest.mark.parametrize(
    ("operator", "shapes", "multiply_adds"),
    [
        (torch.mm, [(4096, 2048), (2048, 1024)], 4096 * 2048 * 1024),
        (torch.bmm, [(8, 512, 2048), (8, 2048, 1024)], 8 * 512 * 2048 * 1024),
        (torch.nn.functional.linear, [(4096, 2048), (1024, 2048), (1024,)], 4096 * 2048 * 1024),
        (torch.conv2d, [(64, 128, 34, 34), (256, 128, 3, 3)], 64 * 256 * 32 * 32 * 128 * 9),
    ],
    ids=["mm", "bmm", "linear", "conv2d"],
)
def test_the_profiler_sees_products_take_their_flops_time(tmp_path, operator, shapes, multiply_adds):
    inputs = [torch.empty(shape, device="cuda") for shape in shapes]
    longest = max(event["dur"] for event in device_events(tmp_path, lambda: operator(*inputs)))
    assert longest == pytest.approx(2 * multiply_adds / 20e12 * 1e6, rel=0.02)


def test_the_profiler_sees_copies(tmp_path):
    upload, download = device_events(tmp_path, lambda: torch.ones(1000).cuda().cpu())
    assert (upload["name"], upload["args"]["bytes"]) == ("Memcpy HtoD (Pageable -> Device)", 4000)
    assert download["name"] == "Memcpy DtoH (Device -> Pageable)"


def test_attention_and_kernels_that_torch_compiles_itself_run(tmp_path):
    rows = torch.empty(2, 4, 128, 64, dtype=torch.bfloat16, device="cuda")
    attention = device_events(
        tmp_path, lambda: torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)
    )
    assert any("flash" in event["name"] for event in attention)
    (kernel,) = device_events(tmp_path, rows.erfinv)
    assert "erfinv" in kernel["name"]


def test_a_layer_that_it_lacks_is_refused():
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_NOT_SUPPORTED"):
        torch.nn.LSTM(8, 8).cuda()(torch.empty(3, 2, 8, device="cuda"))


def test_memory_runs_out():
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(17 << 30, dtype=torch.uint8, device="cuda")


def test_an_event_query_spoils_a_capture():
    done = in_new_process("""
        event = torch.cuda.current_stream().record_event()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            event.query()
    """)
    assert "operation not permitted when stream is capturing" in done.stderr


@pytest.mark.parametrize(
    ("fault", "outcomes", "message"),
    [
        ("once", "ok ok failed ok ok ok", "unspecified launch failure"),
        ("sticky", "ok ok failed failed failed failed", "device-side assert"),
    ],
)
def test_the_fault_switch(fault, outcomes, message):
    done = in_new_process(f"""
        import sys
        value, event = torch.ones(1).cuda(), torch.cuda.current_stream().record_event()
        os.environ.update(NULL_GPU_FAULT={fault!r}, NULL_GPU_FAULT_AFTER="2")
        for call in [event.query] * 4 + [value.neg_, torch.cuda.synchronize]:
            try:
                call()
                print("ok")
            except RuntimeError as error:
                print("failed")
                print(error, file=sys.stderr)
    """)
    assert done.stdout.split() == outcomes.split()
    assert message in done.stderr
