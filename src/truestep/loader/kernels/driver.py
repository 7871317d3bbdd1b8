"""The loop that takes each sample through a program's kernels while it is still in the CPU's cache."""

from truestep.loader.kernels.intrinsics import (
    VECTOR,
    call,
    copy,
    f32,
    fence,
    i64,
    inline,
    move_past_cache,
    prefetch,
)

# An instruction is a row of int64: the kernel's address, the offset of its parameters, then its settings.
# With no kernel it is a gate: where its parameter is 0, as many instructions as its setting are skipped.
INSTRUCTION = 16
_CACHE_LINE = 64


@inline
def _copy_past_cache(target: int, source: int, size: int) -> None:
    """An ordinary store reads each line of memory before writing it. These do not."""
    head = min(-target % _CACHE_LINE, size)
    tail = size - (size - head) % _CACHE_LINE
    copy(target, source, head)
    for at in range(head, tail, VECTOR):
        move_past_cache(target + at, source + at)
    copy(target + tail, source + tail, size - tail)


def drive(
    code: int,
    header: int,
    rows: int,
    params: int,
    params_stride: int,
    out: int,
    count: int,
    scratch: int,
    outgrows_cache: int,
) -> None:
    """`header` holds the values unpacked below; sizes and strides are in bytes."""
    h = i64(header)
    length, data, row_stride, ahead, out_size, image_size = h[0], h[1], h[2], h[3], h[4], h[5]
    first, second, work = scratch, scratch + image_size, scratch + 2 * image_size
    # The next sample, and the start of this one's place, are fetched a piece at a time: asking for all of it
    # at once stalls the processor.
    piece = (ahead // length // _CACHE_LINE + 1) * _CACHE_LINE
    for sample in range(count):
        image, final = data + i64(rows)[sample] * row_stride, out + sample * out_size
        following = data + i64(rows)[min(sample + 1, count - 1)] * row_stride
        fetched, at = 0, 0
        # Kernels write up to a vector too much, which is harmless only where later samples overwrite it.
        direct = (count - 1 - sample) * out_size >= VECTOR and not outgrows_cache
        while at < length:
            instruction = code + 8 * INSTRUCTION * at
            kernel, own = i64(instruction)[0], params + sample * params_stride + 4 * i64(instruction)[1]
            at += 1
            if kernel == 0:
                if f32(own)[0] == 0:
                    at += i64(instruction)[2]
                continue
            while fetched < min(at * piece, ahead):
                prefetch(following + fetched)
                if direct:
                    prefetch(final + fetched)
                fetched += _CACHE_LINE
            target = final if direct and at == length else second if image == first else first
            call(kernel, image, target, instruction + 16, own, work)
            image = target
        if outgrows_cache:
            _copy_past_cache(final, image, out_size)
        elif image != final:
            copy(final, image, out_size)
    fence()
