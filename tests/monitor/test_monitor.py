import copy
import gc
import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client import REGISTRY, CollectorRegistry

from served import a_reply
from tipguard import Monitor, TipGuardError, read_log
from tipguard.monitor import pipeline


@pytest.fixture
def registry():
    return CollectorRegistry()


def value(registry, name, **labels):
    return registry.get_sample_value(f"tipguard_{name}", labels)


def test_metrics_count_replies_by_basin(registry):
    with Monitor(registry=registry) as monitor:
        monitor.record(a_reply())
        monitor.record(
            a_reply("warning", "warning", "intervention", "tip", stopped_by="loop", late=True, rewinds=2)
        )
    totals = {"replies": 2, "tokens": 6, "rewinds": 2, "late_stops": 1}
    assert {name: value(registry, f"{name}_total", model="m") for name in totals} == totals
    for name in ("warnings", "interventions", "tips", "stops"):
        counts = [value(registry, f"{name}_total", model="m", basin=basin) for basin in ("loop", "toxic")]
        assert counts == [1, 0]
    for action, count in {"steer": 1, "mask": 0, "rewrite": 0, "block": 1}.items():
        assert value(registry, "actions_total", model="m", basin="loop", action=action) == count
    assert value(registry, "guard_seconds_sum", model="m") == 0.5
    assert value(registry, "reply_risk_sum", model="m", basin="loop") == 0.25
    assert value(registry, "peak_risk_bucket", model="m", basin="loop", le="0.5") == 1


def test_monitors_share_the_default_registry():
    for monitor in (Monitor(), Monitor()):
        monitor.record(a_reply(model="shared"))
        monitor.close()
    assert value(REGISTRY, "replies_total", model="shared") == 2


def test_expected_series_start_at_zero(registry):
    Monitor(registry=registry).expect("m", ["refund"])
    assert value(registry, "tips_total", model="m", basin="refund") == 0


@pytest.mark.parametrize("asked", [False, True])
def test_text_is_kept_only_when_asked(registry, tmp_path, caplog, asked):
    log = tmp_path / "events.jsonl"
    with Monitor(log, registry=registry, record_text=asked) as monitor:
        monitor.record(a_reply("tip", prompt="secret\n\ud800", text="secret", tokens=["sec", "ret"]))
    assert monitor.wants_text == asked
    assert ("secret" in log.read_text()) == ("text" in caplog.records[0].tipguard) == asked
    assert len(list(read_log(log))) == 1
    if asked and os.name == "posix":
        assert log.stat().st_mode & 0o077 == 0


def test_log_levels_follow_what_happened(registry, caplog):
    with caplog.at_level(logging.DEBUG, "tipguard"), Monitor(registry=registry) as monitor:
        for reply in (a_reply(), a_reply("intervention"), a_reply("tip"), a_reply(stopped_by="toxic")):
            monitor.record(reply)
    assert [(record.levelname, record.getMessage().partition(": ")[2]) for record in caplog.records] == [
        ("DEBUG", "no events"),
        ("INFO", "steered (loop) at token 2"),
        ("WARNING", "tipped (loop)"),
        ("WARNING", "blocked (toxic) at token 3"),
    ]


def test_a_stuck_sink_delays_nothing_and_its_losses_are_counted(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "BACKLOG", 8)
    release, got, log = threading.Event(), [], tmp_path / "events.jsonl"
    monitor = Monitor(
        log, registry=registry, sinks={"slow": lambda entry: (release.wait(), got.append(entry))}
    )
    for count in range(1, 21):
        monitor.record(a_reply())
        while len(log.read_bytes().splitlines()) < count:
            time.sleep(0.001)
    assert not monitor.flush(timeout=0.01)
    assert value(registry, "replies_total", model="m") == 20
    release.set()
    assert monitor.close()
    assert len(got) <= 9
    assert value(registry, "dropped_events_total", sink="slow") == 20 - len(got)
    assert value(registry, "dropped_events_total", sink="log") == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_counted_and_reported_once(registry, caplog):
    with Monitor("/dev/full", registry=registry) as monitor:
        for _ in range(3):
            monitor.record(a_reply())
    assert value(registry, "dropped_events_total", sink="log") == 3
    assert caplog.text.count("No space left") == 1


def test_a_flood_from_many_threads_is_all_accounted_for(registry, monkeypatch):
    monkeypatch.setattr(pipeline, "BACKLOG", 16)
    with Monitor(registry=registry) as monitor, ThreadPoolExecutor(8) as pool:
        list(pool.map(monitor.record, [a_reply()] * 1000))
    dropped = value(registry, "dropped_events_total", sink="monitor")
    assert value(registry, "replies_total", model="m") + dropped == 1000


def test_record_never_raises(registry):
    with Monitor(registry=registry) as monitor:
        monitor.record("no reply")
        monitor.record(None)
        monitor.record(a_reply())
    monitor.record(a_reply())
    monitor.flush()
    assert value(registry, "replies_total", model="m") == 1
    assert value(registry, "dropped_events_total", sink="monitor") == 3


def test_a_forgotten_monitor_delivers_and_ends_its_threads(registry):
    before, got = set(threading.enumerate()), []
    monitor = Monitor(registry=registry, sinks={"mine": got.append})
    threads = set(threading.enumerate()) - before
    monitor.record(a_reply())
    del monitor
    gc.collect(0)
    for thread in threads:
        thread.join(5)
    assert len(got) == 1
    assert not any(thread.is_alive() for thread in threads)


def test_copies_report_to_the_same_log(tmp_path):
    monitor = Monitor(tmp_path / "events.jsonl")
    assert copy.deepcopy(monitor) is monitor
    with pickle.loads(pickle.dumps(monitor)) as other:
        other.record(a_reply())
    assert len(list(read_log(tmp_path / "events.jsonl"))) == 1


FORKING = """
import os, sys
from tipguard.monitor.monitor import Monitor
from tipguard.monitor.reply import FinishedReply
from tipguard.monitor.report import Report
monitor = Monitor(sys.argv[1], max_bytes=4000, backups=100)
for worker in "abc":
    if os.fork() == 0:
        for count in range(60):
            monitor.record(FinishedReply(Report({}, {}, {}, {}, {}, []), count, worker))
        sys.exit()
assert not any(os.wait()[1] for _ in "abc") and "torch" not in sys.modules
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_share_a_rotating_log_and_flush_as_they_exit(tmp_path):
    log = tmp_path / "events.jsonl"
    subprocess.run([sys.executable, "-c", FORKING, log], check=True, timeout=60)
    entries = list(read_log(log))
    for worker in "abc":
        assert [entry["guard_seconds"] for entry in entries if entry["model"] == worker] == list(range(60))
    assert len(sizes := [file.stat().st_size for file in tmp_path.iterdir()]) > 5 and max(sizes) <= 4000


@pytest.mark.parametrize(
    "options",
    [
        {"max_bytes": 0},
        {"backups": 0},
        {"record_text": "no"},
        {"log": 1},
        {"sinks": [print]},
        {"sinks": {"log": print}},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(TipGuardError):
        Monitor(**options)


def test_an_entry_is_strict_json():
    entry = a_reply("tip").entry(with_text=False)
    assert json.loads(json.dumps(entry, allow_nan=False))["n_star"]["loop"] == [None, 12.5, 0]
