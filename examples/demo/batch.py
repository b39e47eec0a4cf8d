"""Batch work, for two minutes at most. With a path it overwrites that file, and else it computes.

It prints the time and what it got done: MiB, or seconds of CPU.
"""

import json
import mmap
import os
import sys
import threading
import time

LIFETIME, REPORT_EVERY = 120, 0.05
WRITERS, BLOCK, BLOCKS = 8, 1 << 20, 16


def report(amount: float) -> None:
    os.write(1, json.dumps([time.monotonic(), [amount]]).encode() + b"\n")


def compute() -> None:
    while True:
        before = time.process_time()
        while time.process_time() < before + REPORT_EVERY:
            sum(n * n for n in range(2000))
        report(time.process_time() - before)


def write(path: str, part: int) -> None:
    file, block = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_DIRECT), mmap.mmap(-1, BLOCK)
    while True:
        for number in range(BLOCKS):
            os.pwrite(file, block, (part * BLOCKS + number) * BLOCK)
            if number % 4 == 3:
                report(4)


def main(path: str = "") -> None:
    for target, arguments in (
        [(write, (path, n)) for n in range(WRITERS)] if path else [(compute, ())]
    ):
        threading.Thread(target=target, args=arguments, daemon=True).start()
    time.sleep(LIFETIME)


if __name__ == "__main__":
    main(*sys.argv[1:])
