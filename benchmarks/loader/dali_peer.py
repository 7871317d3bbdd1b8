"""ImageNet's training transform in DALI, on the CPU. For each line of input it prints images a second.

python dali_peer.py FOLDER BATCH_SIZE THREADS
"""

import sys
import time

from nvidia.dali import fn, pipeline_def, types

BATCHES = 12


@pipeline_def
def training(folder):
    files, labels = fn.readers.file(file_root=folder, random_shuffle=True)
    images = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1.0], num_attempts=10)
    images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)
    mirror = fn.random.coin_flip()
    return fn.crop_mirror_normalize(images, mean=[125.0] * 3, std=[63.0] * 3, mirror=mirror), labels


def main(folder, batch_size, threads):
    pipeline = training(folder, batch_size=batch_size, num_threads=threads, device_id=None)
    pipeline.build()
    for _ in sys.stdin:
        for _ in range(2):  # made while it waited
            pipeline.run()
        start = time.perf_counter()
        for _ in range(BATCHES):
            pipeline.run()
        taken = time.perf_counter() - start
        time.sleep(0.5)  # it goes on to fill its queue, which would slow the next contender
        print(BATCHES * batch_size / taken, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
