"""The device path: on `meta` tensors, which raise if they are read back to the host, and on CUDA."""

from collections import namedtuple
from contextlib import contextmanager
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.loader.helpers import assert_same, cifar, epochs, no_warning
from tests.loader.own import as_torchvision_does, own
from tests.null_gpu import sleep
from tests.null_gpu.helpers import device_events, in_new_process
from truestep import Loader
from truestep.loader import device as devices
from truestep.loader import feeds
from truestep.loader.sources import memory
from truestep.loader.sources.columns import Dense
from truestep.loader.sources.layout import map_fields
from truestep.loader.threads import ThreadPool
from truestep.loader.transforms.chain import Pipeline

BILINEAR = v1.InterpolationMode.BILINEAR
USUAL = [v1.RandomCrop(12, 4), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.25)]
PIPELINES = {
    "usual": USUAL,
    "on PIL images": [
        v1.RandomResizedCrop(9),
        v1.Resize(14),
        v1.Pad(2, padding_mode="reflect"),
        v1.RandomGrayscale(0.5),
        v1.CenterCrop(13),
        v2.RandomErasing(),
        v1.PILToTensor(),
    ],
    "policies": [
        v1.RandomChoice([v1.RandAugment(), v1.AutoAugment(interpolation=v1.InterpolationMode.BICUBIC)]),
        v1.GaussianBlur(3),
        v1.Resize(7, v1.InterpolationMode.NEAREST),
        v1.ToTensor(),
    ],
    "on floats": [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.RandomApply([v2.ColorJitter(0.3, 0.3, 0.3, 0.1), v2.RandomVerticalFlip()]),
        v2.RandomAffine(10, (0.1, 0.1), interpolation=BILINEAR, fill=0.5),
        v2.RandomRotation(8, BILINEAR),
        v2.RandomResizedCrop(16),
        v2.Grayscale(3),
        v2.ToDtype(torch.float64),
    ],
}
pipelines = pytest.mark.parametrize("name", PIPELINES)
placements = pytest.mark.parametrize("placement", ["kept on", "streamed to"])


def loader_on(device, name, **arguments):
    with no_warning():
        return Loader(cifar(v2.Compose(PIPELINES[name])), 5, shuffle=True, device=device, **arguments)


def set_placement(monkeypatch, placement):
    if placement == "streamed to":
        monkeypatch.setattr(devices, "room", lambda device: 0)


def outline(batches):
    return map_fields(lambda tensor: (tensor.shape, tensor.dtype, tensor.is_contiguous()), batches)


class Launches(TorchDispatchMode):
    """The operators that would launch work on the device, and the tensors copied to it."""

    def __init__(self):
        super().__init__()
        self.names, self.uploads = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta and result.numel() and not operator.is_view:
            self.names.append(operator.__name__)
            if args and isinstance(args[0], torch.Tensor) and not args[0].is_meta:
                self.uploads.append(args[0])
        return result


@pipelines
@placements
def test_the_device_path_reads_nothing_back_and_gives_the_cpus_shapes_and_dtypes(
    monkeypatch, name, placement
):
    set_placement(monkeypatch, placement)
    loader = loader_on("meta", name)
    batches = list(loader)
    assert all(field.is_meta for batch in batches for field in batch)
    assert outline(batches) == outline(list(loader_on(None, name)))
    assert f"{placement} meta" in loader.explain()


@pytest.mark.parametrize(
    ("free", "limit", "kept"),
    [(80e9, None, [1, 2]), (1e9, None, [2]), (80e9, 0, []), (80e9, 150e6, [1, 2]), (1e9, 4e9, [0, 1, 2])],
)
def test_only_small_data_is_kept_on_the_device_unless_device_memory_allows_more(
    monkeypatch, free, limit, kept
):
    monkeypatch.setattr(memory, "available", lambda device: free)
    columns = [torch.zeros(1).expand(1000, width) for width in (100_000, 25_000, 1000)]  # 400, 100 and 4 MB
    loader = Loader(TensorDataset(*columns), 2, device="meta", device_memory=limit)
    assert [at for at, line in enumerate(loader.explain().splitlines()[2:]) if "kept on" in line] == kept
    with Launches() as launches:
        iter(loader)
    assert sorted(tensor.nbytes for tensor in launches.uploads) == sorted(columns[at].nbytes for at in kept)


def test_erasing_with_noise_runs_on_the_device():
    (batch,) = Loader(torch.ones(4, 3, 8, 8), 4, device="meta", transform=v2.RandomErasing(value="random"))
    assert batch.is_meta


def test_data_is_uploaded_once_as_stored_and_a_batch_takes_few_launches():
    dataset = cifar(v1.Compose([v1.RandomCrop(32, 4), *USUAL[1:]]), count=6144, size=32)
    loader = Loader(dataset, 512, shuffle=True, device="meta")
    with Launches() as first:
        list(loader)
    with Launches() as second:
        list(loader)
    assert [(t.dtype, t.nbytes) for t in first.uploads if t.nbytes > 1e5] == [
        (torch.uint8, dataset.data.nbytes)
    ]
    assert not [tensor for tensor in second.uploads if tensor.nbytes > 1e5]
    assert len(second.names) / len(loader) < 18


def test_data_that_is_edited_or_replaced_is_uploaded_again():
    dataset = TensorDataset(torch.zeros(5000, 1000))
    loader = Loader(dataset, 1000, device="meta")

    def uploads():
        with Launches() as launches:
            list(loader)
        return sum(tensor.nbytes > 1e6 for tensor in launches.uploads)

    assert (uploads(), uploads()) == (1, 0)
    dataset.tensors[0][3] = 1
    assert (uploads(), uploads()) == (1, 0)
    dataset.tensors = (torch.ones(5000, 1000),)
    assert (uploads(), uploads()) == (1, 0)


@pipelines
@pytest.mark.parametrize("feed", ["resident", "streamed"])
def test_the_devices_feeds_give_the_kernels_values_when_run_on_the_cpu(name, feed):
    data = torch.from_numpy(cifar().data).movedim(3, 1)
    pipeline, pool, rows = (
        Pipeline(PIPELINES[name], Dense(data, "pil").form),
        ThreadPool(2),
        np.array([3, 23, 3, 0]),
    )

    def rng():
        return np.random.default_rng(0)

    if feed == "resident":
        found = feeds.DeviceFeed(data, pipeline, rng, feeds.DeviceIndices())
    else:
        found = feeds.StreamFeed(data, pipeline, rng, pool, torch.device("cpu"))
    expected = feeds.HostFeed(data, pipeline, rng, pool, pieces=1, pinned=False)
    assert_same(found.start(rows)(), expected.start(rows)(), atol=1e-5)
    pool.stop()


def test_data_that_is_on_a_device_already_stays_there_field_by_field():
    dataset = TensorDataset(torch.ones(9, 3, 4, 4, device="meta"), torch.arange(9))
    images, labels = next(iter(Loader(dataset, 4, transform=v2.RandomRotation(9))))
    assert images.is_meta
    assert labels.tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize("cache", [False, True])
def test_every_path_delivers_to_the_device_before_batch_transform(cache):
    Pair = namedtuple("Pair", ["x", "more"])
    own = [Pair(torch.ones(2), {"name": "a", "y": 1})] * 4
    loader = Loader(own, 2, device="meta", cache=cache, batch_transform=lambda b: (b.x.device, b.more))
    for device, more in loader:
        assert (device.type, more["y"].device.type, more["name"]) == ("meta", "meta", ["a", "a"])
    partly = cifar(v1.Compose([v1.ToTensor(), torch.sin])) + cifar(v1.ToTensor())
    assert all(field.is_meta for batch in Loader(partly, 5, True, device="meta") for field in batch)


def test_streaming_to_another_gpu_puts_no_context_on_the_first(monkeypatch):
    """torch's own context managers, over a SIMULATED driver. A new thread starts on GPU 0."""
    current, selected = [0], set()

    def stream_on(index):
        return SimpleNamespace(device=torch.device("cuda", index))

    def exchange(index):
        before, current[0] = current[0], index
        return before

    def select(index):
        selected.add(index)  # from CUDA 12 on, this creates a context
        return exchange(index)

    for name, fake in {
        "is_available": lambda: True,
        "current_device": lambda: current[0],
        "current_stream": lambda device: stream_on(current[0] if device is None else device.index),
        "set_stream": lambda stream: select(stream.device.index),
        "_exchange_device": select,
        "_maybe_exchange_device": exchange,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with devices.working_on(stream_on(1)):
        assert current == [1]
    assert (current, selected) == ([0], {1})
    with torch.cuda.stream(stream_on(1)):
        pass
    assert selected == {0, 1}


def test_a_gpus_free_memory_is_known_under_a_custom_allocator(monkeypatch):
    def no_count(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch.cuda, "memory_reserved", no_count)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (700, 1000))
    assert memory.available(torch.device("cuda:0")) == 700


@contextmanager
def waits_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


computed_values = pytest.mark.real_card("it reads computed values")


@pytest.mark.cuda
@pipelines
@placements
def test_on_cuda_the_host_never_waits_and_the_batches_have_the_cpus_form(monkeypatch, name, placement):
    set_placement(monkeypatch, placement)
    loader = loader_on("cuda", name)
    with waits_forbidden():
        found = epochs(loader)
    assert all(field.is_cuda for batches, _ in found for batch in batches for field in batch)
    assert outline(found) == outline(epochs(loader_on(None, name)))
    assert f"{placement} cuda" in loader.explain()


@pytest.mark.cuda
@computed_values
@pipelines
@placements
def test_on_cuda_the_batches_are_the_cpus(monkeypatch, name, placement):
    set_placement(monkeypatch, placement)
    found = epochs(loader_on("cuda", name))
    assert_same(map_fields(torch.Tensor.cpu, found), epochs(loader_on(None, name)), atol=1e-4)


@pytest.mark.cuda
@pytest.mark.real_card("only a card can show a race")
def test_streamed_batches_are_intact_while_the_gpu_lags_behind(monkeypatch):
    set_placement(monkeypatch, "streamed to")
    rows, sums = torch.arange(256.0).view(-1, 1).expand(-1, 1 << 18).contiguous(), []
    for batch in Loader(rows, 8, device="cuda"):
        torch.cuda._sleep(5_000_000)
        sums.append(torch.stack([batch.amin(1), batch.amax(1)], 1))
    assert torch.equal(torch.cat(sums).cpu(), rows[:, :2])


@pytest.mark.cuda
@computed_values
def test_on_cuda_to_tensor_gives_dataloaders_very_values():
    dataset = cifar(v1.ToTensor())
    found = list(Loader(dataset, 5, device="cuda"))
    assert_same(map_fields(torch.Tensor.cpu, found), list(DataLoader(dataset, 5)))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:truestep")
def test_on_cuda_a_per_sample_step_adds_no_wait():
    loader = Loader(torch.rand(8, 3, 4, 4, device="cuda"), 4, transform=torch.sin)
    with waits_forbidden():
        found = list(loader)
    assert [(batch.is_cuda, batch.shape) for batch in found] == [(True, (4, 3, 4, 4))] * 2


@pytest.mark.cuda
@computed_values
@pytest.mark.filterwarnings("ignore:truestep")
def test_on_cuda_a_per_sample_step_gives_its_values():
    data = torch.rand(8, 3, 4, 4, device="cuda")
    assert_same(torch.cat(list(Loader(data, 4, transform=torch.sin))), data.sin())


@pytest.mark.cuda
def test_pin_memory_gives_pinned_batches():
    dataset = cifar(v1.ToTensor())
    batches = list(Loader(dataset, 5, pin_memory=True))
    assert all(field.is_pinned() for batch in batches for field in batch)
    assert_same(batches, list(DataLoader(dataset, 5)))


@pytest.mark.cuda
@pipelines
@placements
def test_on_cuda_batches_are_queued_while_the_gpu_is_still_busy_with_earlier_work(
    monkeypatch, name, placement
):
    """This also sees the waits that torch does not know of, as in a pageable copy or in cudaFree."""
    set_placement(monkeypatch, placement)
    loader = loader_on("cuda", name)
    epochs(loader)  # a card waits when it first loads a kernel
    torch.cuda.synchronize()
    sleep(500)
    earlier_work = torch.cuda.current_stream().record_event()
    assert len(list(islice(loader, 2))) == 2  # a whole epoch could fill the launch queue
    assert not earlier_work.query()
    earlier_work.synchronize()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:truestep")
@pytest.mark.parametrize("path", ["streamed", "per sample"])
def test_rows_that_need_no_kernel_reach_cuda_as_dataloader_gives_them(monkeypatch, path):
    set_placement(monkeypatch, "streamed to")
    dataset = TensorDataset(torch.randn(50, 7), torch.arange(50))
    dataset = dataset if path == "streamed" else [{"x": x, "y": y} for x, y in dataset]
    found = epochs(Loader(dataset, 8, shuffle=True, device="cuda"))
    assert all(field.is_cuda for field in tree_leaves([batches for batches, _ in found]))
    assert_same(map_fields(torch.Tensor.cpu, found), epochs(DataLoader(dataset, 8, shuffle=True)))


def uploads_in(folder, work):
    """The bytes and the stream of each copy of over 100 KB to the device."""
    copies = [event["args"] for event in device_events(folder, work) if "HtoD" in event["name"]]
    return [(copy["bytes"], copy["stream"]) for copy in copies if copy["bytes"] > 1e5]


@pytest.mark.cuda
def test_on_cuda_data_that_fits_is_uploaded_once_as_stored(tmp_path):
    dataset = cifar(v1.ToTensor(), count=6144, size=32)
    loader = Loader(dataset, 512, shuffle=True, device="cuda")
    assert [size for size, _ in uploads_in(tmp_path, lambda: list(loader))] == [dataset.data.nbytes]
    assert not uploads_in(tmp_path, lambda: list(loader))


@pytest.mark.cuda
def test_on_cuda_streamed_data_goes_as_stored_and_beside_the_loops_own_stream(tmp_path, monkeypatch):
    ((_, own_stream),) = uploads_in(tmp_path, torch.ones(10**5).cuda)
    set_placement(monkeypatch, "streamed to")
    dataset = cifar(v1.ToTensor(), count=6144, size=32)
    loader = Loader(dataset, 512, shuffle=True, device="cuda")
    sizes, streams = zip(*uploads_in(tmp_path, lambda: list(loader)), strict=True)
    assert sum(sizes) == dataset.data.nbytes
    assert own_stream not in streams


@pytest.mark.cuda
@placements
def test_on_cuda_later_epochs_take_no_more_memory(monkeypatch, placement):
    set_placement(monkeypatch, placement)
    loader = Loader(torch.rand(64, 1 << 16), 8, shuffle=True, device="cuda")

    def reserved_after(count):
        for _ in range(count):
            for _ in loader:
                torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    assert reserved_after(5) + (20 << 20) >= reserved_after(40)


@pytest.mark.cuda
@pytest.mark.null_gpu
def test_loading_to_the_second_gpu_puts_no_context_on_the_first():
    source = """
        import truestep
        for size in (1 << 10, 1 << 17):
            loader = truestep.Loader(torch.ones(1024, size), 8, device="cuda:1")
            print({str(batch.device) for batch in loader}, "streamed" in loader.explain())
        print(torch._C._cuda_hasPrimaryContext(0))
    """
    done = in_new_process(source, NULL_GPU_COUNT="2", NULL_GPU_GB="0.9", NULL_GPU_NOCOPY="1")
    assert done.stdout.splitlines() == ["{'cuda:1'} False", "{'cuda:1'} True", "False"], done.stderr


@pytest.mark.cuda
@pytest.mark.parametrize("device_memory", [None, 0])
def test_on_cuda_a_followed_method_adds_no_wait_and_shows_an_edit_in_the_next_batch(device_memory):
    dataset = own(as_torchvision_does)
    batches = iter(Loader(dataset, 5, device="cuda", device_memory=device_memory))
    with waits_forbidden():
        next(batches)
        dataset.pixels[7] = 0
        edited, *others = batches
    assert all(field.is_cuda for batch in (edited, *others) for field in batch)
    assert_same([field.cpu() for field in edited], list(DataLoader(dataset, 5))[1])


@pytest.mark.cuda
def test_on_cuda_large_data_takes_only_a_few_batches_of_memory():
    rows = np.lib.stride_tricks.as_strided(
        np.zeros(1 << 14, np.float32), (1 << 13, 1 << 14), (0, 4)
    )  # 537 MB
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in islice(Loader(rows, 64, device="cuda"), 12):
        pass
    assert torch.cuda.max_memory_allocated() - before < 64e6


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:truestep")
def test_on_cuda_workers_leave_the_device_to_the_loops_process():
    dataset = cifar(v1.Compose([v1.ToTensor(), torch.sinh]))
    found = list(Loader(dataset, 5, device="cuda", num_workers=1))
    assert all(field.is_cuda for batch in found for field in batch)
    assert_same(map_fields(torch.Tensor.cpu, found), list(DataLoader(dataset, 5)))
