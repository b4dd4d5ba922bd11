"""A server beside another process, which takes the card's memory and makes an allocation fail."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kit.memory import load
from kit.memory.limits import PATIENCE_SECONDS
from kit.memory.meter import open_meter
from kit.memory.neighbour import REPORT_SECONDS, Neighbour, start_neighbour
from kit.models import shapes
from kit.models.checkpoint import write_checkpoint
from kit.recorder import CheckFailed, Recorder
from kit.server import Server, serve, wait_until
from kit.settings import MIB, Settings, mib

POOL_TOKENS = 8192
REHEARSAL_POOL_TOKENS = 2048
# The neighbour takes the last of the card this long after a request is sent. One of these falls in
# the loading.
STRIKE_DELAYS_SECONDS = [0.1, 0.03, 0.01, 0.3, 0.003, 0.05]
HOLD_SECONDS = 1.5
# It fills no page, so no run of it finds another in the prefix cache.
SHORT_PROMPT = list(range(10, 20))


def run(settings: Settings, recorder: Recorder) -> None:
    config = shapes.llama_1b(settings.is_rehearsal)
    model = write_checkpoint(Path(tempfile.mkdtemp()), config, repeat_layers=True)
    pool_tokens = REHEARSAL_POOL_TOKENS if settings.is_rehearsal else POOL_TOKENS
    meter = open_meter(settings)

    with start_neighbour(meter) as neighbour:
        # The weights stay where they are, so that only the KV cache can make room.
        flags = ("--offload=never", f"--kv-cache-tokens={pool_tokens}", *neighbour.serve_flags)
        with (
            recorder.guard("a neighbour"),
            serve(settings, recorder, "a neighbour", model, *flags) as server,
        ):
            meter.follow(server)
            check_squeeze(recorder, server, neighbour, config.vocab_size)

        neighbour.release()
        check = "a failed allocation"
        with (
            recorder.guard(check),
            serve(settings, recorder, check, model, *flags, "--idle-unload", "1s") as server,
        ):
            meter.follow(server)
            check_failed_allocation(recorder, server, neighbour)


def check_squeeze(
    recorder: Recorder, server: Server, neighbour: Neighbour, vocab_size: int
) -> None:
    generator = random.Random(0)
    load.overfill_pool(server, vocab_size, generator)
    time.sleep(REPORT_SECONDS)
    full_bytes = server.memory()["kv_cache_bytes"]

    def squeeze() -> bool:
        """A worker gives up its workspace before its KV cache, so the neighbour takes that too."""
        neighbour.leave_free(0)
        time.sleep(REPORT_SECONDS)
        return bool(server.memory()["kv_cache_bytes"] < full_bytes)

    has_shrunk = wait_until(squeeze, PATIENCE_SECONDS)
    shrunk_bytes = server.memory()["kv_cache_bytes"]
    recorder.judge(
        "a neighbour takes all that is free",
        has_shrunk,
        f"The KV cache went from {mib(full_bytes)} to {mib(shrunk_bytes)}.",
        full_bytes=full_bytes,
        shrunk_bytes=shrunk_bytes,
    )

    with recorder.guard("a full load beside it"):
        streams = load.overfill_pool(server, vocab_size, generator)
        worker = server.worker()
        recorder.judge(
            "a full load beside it",
            worker["kv_cache_available_tokens"] < worker["kv_cache_tokens"],
            f"All {streams} streams finished with room for {worker['kv_cache_available_tokens']} "
            f"of {worker['kv_cache_tokens']} tokens, and "
            f"{worker['oom_recoveries']} allocations failed.",
        )

    neighbour.release()
    pool_tokens = server.worker()["kv_cache_tokens"]
    has_grown = wait_until(
        lambda: server.worker()["kv_cache_available_tokens"] == pool_tokens, PATIENCE_SECONDS
    )
    available_tokens = server.worker()["kv_cache_available_tokens"]
    recorder.judge(
        "the neighbour leaves",
        has_grown,
        f"There is room for {available_tokens} of {pool_tokens} tokens.",
    )


def check_failed_allocation(recorder: Recorder, server: Server, neighbour: Neighbour) -> None:
    """A worker checks free memory first, so the neighbour allocates while the weights reload."""
    server.may_restart = True
    expected_text = server.complete(SHORT_PROMPT, 8)["choices"][0]["text"]
    before = server.worker()
    needed_bytes = before["memory"]["planned_peak_bytes"] + 128 * MIB

    for delay_seconds in STRIKE_DELAYS_SECONDS:
        if not wait_until(lambda: server.memory()["weights_bytes"] == 0, PATIENCE_SECONDS):
            raise CheckFailed("The worker did not unload its weights.")
        # Most of a large card is taken beforehand, so that the strike is quick.
        neighbour.leave_free(needed_bytes)
        text = complete_during_strike(server, neighbour, delay_seconds)

        time.sleep(REPORT_SECONDS)
        after = server.worker()
        has_restarted = after["pid"] != before["pid"]
        failures = after["oom_recoveries"] - before["oom_recoveries"]
        if has_restarted or failures > 0:
            outcome = (
                "The worker restarted"
                if has_restarted
                else f"The worker recovered from {failures} failures"
            )
            tokens = (
                "the same tokens"
                if text == expected_text
                else f"`{text}` in place of `{expected_text}`"
            )
            recorder.judge(
                "a failed allocation",
                text == expected_text,
                f"{outcome}, and the request got {tokens}.",
            )
            return
    raise CheckFailed(
        f"No allocation failed in {len(STRIKE_DELAYS_SECONDS)} tries, so recovery was not seen."
    )


def complete_during_strike(server: Server, neighbour: Neighbour, delay_seconds: float) -> str:
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.complete, SHORT_PROMPT, 8)
        time.sleep(delay_seconds)
        neighbour.leave_free(0)
        time.sleep(HOLD_SECONDS)
        neighbour.release()
        text: str = answer.result()["choices"][0]["text"]
    return text
