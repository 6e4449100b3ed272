"""The shipped configuration, checked by promtool and run by a real Prometheus."""

import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from served import until

EXAMPLES = Path(__file__).parents[2] / "examples/prometheus"

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus on PATH"
)


def promtool(*words, given=None):
    result = subprocess.run(["promtool", *words], cwd=EXAMPLES, input=given, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_are_valid_and_fire_when_they_should():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts_test.yml")


def test_the_metrics_are_well_formed_and_hold_all_that_the_rules_read(served):
    page = served.http.get("/metrics").text
    promtool("check", "metrics", given=page)
    read = set(re.findall(r"(?<!:)\btipguard_\w+", (EXAMPLES / "alerts.yml").read_text()))
    assert read and read <= set(re.findall(r"^\w+", page, re.M))


def test_a_real_scrape_with_the_key(serve, tmp_path):
    server = serve(api_key="key").start().ready()
    server.chat()
    (tmp_path / "key").write_text("key")
    shutil.copy(EXAMPLES / "alerts.yml", tmp_path)
    config = (
        (EXAMPLES / "prometheus.yml")
        .read_text()
        .replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    )
    config = re.sub(r"# (authorization|  credentials_file)", r"\1", config).replace("15s", "200ms")
    (tmp_path / "prometheus.yml").write_text(config.replace("/etc/prometheus/tipguard.key", "key"))
    words = [
        "prometheus",
        "--web.listen-address=127.0.0.1:0",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
    ]
    with (
        (log := tmp_path / "log").open("w") as errors,
        subprocess.Popen(words, cwd=tmp_path, stderr=errors) as process,
    ):
        try:
            until(lambda: "Server is ready" in log.read_text() or process.poll())
            address = re.search(r'Listening on" address=(\S+)', log.read_text())[1]
            with httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as api:

                def query(expression):
                    return api.get("/query", params={"query": expression}).json()["data"]["result"]

                until(lambda: query('tipguard_replies_total{model="tiny"} == 1'), pause=0.25)
                assert len(query("tipguard_peak_risk_count == 1")) == 3
                until(lambda: query("model:tipguard_replies:increase15m"), pause=0.25)
        finally:
            process.terminate()
