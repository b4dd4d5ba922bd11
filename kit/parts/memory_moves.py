"""Weights that leave the card for another process, and return when it has gone."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kit.memory.meter import open_meter
from kit.memory.neighbour import REPORT_SECONDS, Neighbour, start_neighbour
from kit.models import shapes, words
from kit.models.checkpoint import write_checkpoint
from kit.recorder import CheckFailed, Recorder
from kit.report import Row, Verdict
from kit.server import Server, serve, wait_until
from kit.settings import Settings, mib
from kit.speed.timing import record_rate

PROMPT_TOKENS = 1024
REHEARSAL_TOKENS = 128
# Weights wait up to 32 seconds before they return.
PATIENCE_SECONDS = 90


def run(settings: Settings, recorder: Recorder) -> None:
    config = shapes.llama_wide(settings.is_rehearsal)
    model = write_checkpoint(Path(tempfile.mkdtemp()), config, repeat_layers=True)
    meter = open_meter(settings)
    generator = random.Random(0)

    def time_prompt(server: Server, check: str) -> None:
        length = REHEARSAL_TOKENS if settings.is_rehearsal else PROMPT_TOKENS
        prompt = words.random_prompt(generator, length, config.vocab_size)
        started = time.perf_counter()
        server.complete(prompt, 1)
        record_rate(settings, recorder, check, length / (time.perf_counter() - started))

    with (
        recorder.guard("moves"),
        start_neighbour(meter) as neighbour,
        serve(settings, recorder, "moves", model, *neighbour.serve_flags) as server,
    ):
        meter.follow(server)
        whole_bytes = server.memory()["weights_bytes"]
        time_prompt(server, "a prompt with all weights on the card")
        check_stream_outlasts_moves(settings, recorder, server, neighbour)
        moved_bytes = whole_bytes - server.memory()["weights_bytes"]
        leaving_seconds = seconds_of_moves(server)
        record_move(settings, recorder, "moves to the host", moved_bytes, leaving_seconds)
        time_prompt(server, "a prompt under offload")

        neighbour.release()
        if not wait_until(
            lambda: server.memory()["weights_bytes"] == whole_bytes, PATIENCE_SECONDS
        ):
            raise CheckFailed("The weights did not return when the neighbour left.")
        returning_seconds = seconds_of_moves(server) - leaving_seconds
        record_move(settings, recorder, "moves to the card", moved_bytes, returning_seconds)


def check_stream_outlasts_moves(
    settings: Settings, recorder: Recorder, server: Server, neighbour: Neighbour
) -> None:
    """The neighbour takes whatever the worker frees, until half of the layers have had to move."""

    def squeeze() -> bool:
        worker = server.worker()
        if worker["offloaded_layers"] * 2 >= worker["layers"]:
            return True
        neighbour.leave_free(0)
        time.sleep(REPORT_SECONDS)
        return False

    def stream_until_squeezed() -> int:
        streams = 0
        while not squeezing.done():
            server.complete([10, 11, 12], 8 if settings.is_rehearsal else 64)
            streams += 1
        return streams

    with ThreadPoolExecutor(1) as pool:
        squeezing = pool.submit(wait_until, squeeze, PATIENCE_SECONDS)
        streams = stream_until_squeezed()
    if not squeezing.result():
        raise CheckFailed("The worker did not move half of its layers for the neighbour.")
    worker = server.worker()
    recorder.add(
        Row(
            "streams beside a growing neighbour",
            Verdict.PASSED,
            f"All {streams} finished while {worker['offloaded_layers']} of {worker['layers']} "
            f"layers moved, and {worker['oom_recoveries']} allocations failed.",
        )
    )


def seconds_of_moves(server: Server) -> float:
    """The time that all moves so far have taken, by the worker's log."""
    time.sleep(REPORT_SECONDS)
    return sum(map(int, server.log.find_all(r"weights moved in (\d+) ms"))) / 1000


def record_move(
    settings: Settings, recorder: Recorder, check: str, moved_bytes: int, seconds: float
) -> None:
    if settings.is_rehearsal:
        finding = f"{mib(moved_bytes)} moved. A rehearsal quotes no speed."
        recorder.add(Row(check, Verdict.PASSED, finding))
    else:
        finding = f"{mib(moved_bytes)} moved in {seconds:.2f} s."
        figures = {"moved_bytes": moved_bytes, "seconds": seconds}
        recorder.add(Row(check, Verdict.PASSED, finding, figures))
