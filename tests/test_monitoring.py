"""The alert rules and the Grafana dashboard in deploy/, by promtool and by the real metrics."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from router.dispatch.cluster import Cluster
from router.dispatch.dispatcher import Job
from router.dispatch.registry import WorkerHandle
from router.observability.timing import RequestArrival
from router.observability.tracker import RequestTracker
from router.settings import RouterSettings
from workers.protocol import Peer, Role, Sampling, WorkerInfo
from workers.settings import WorkerSettings

DEPLOY = Path(__file__).parents[1] / "deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
GRAFANA = json.loads((DEPLOY / "grafana.json").read_text())
TARGETS = [target for panel in GRAFANA["panels"] for target in panel["targets"]]


def promtool(*arguments):
    assert shutil.which("promtool"), "this needs promtool on the PATH, which `make quick` fetches"
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, cwd=DEPLOY)
    assert done.returncode == 0, done.stdout + done.stderr


def exported():
    """By a router that has served one request and refused one, with a worker in each state."""
    with contextlib.closing(Cluster(RouterSettings(), "127.0.0.1")) as cluster:
        tracker = RequestTracker(cluster, "model", None)
        tracker.stop(tracker.start(Job([1], Sampling(1), 1, print), 0, RequestArrival(0, 0)), None)
        tracker.metrics.tenants["default"].errors[429] += 1
        for flag in ("draining", "silent", "dead"):
            cluster.registry.workers[flag] = WorkerHandle(flag, Role.CONTEXT, None, **{flag: True})
        info = WorkerInfo(Peer("ready", "", 8), None, (), WorkerSettings())
        cluster.registry.workers["ready"] = WorkerHandle("ready", Role.GENERATION, info)
        families = text_string_to_metric_families(tracker.metrics.render().decode())
        return [sample for family in families for sample in family.samples]


def test_every_series_label_and_value_that_they_use_is_exported():
    samples, unknown = exported(), []
    queries = [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES]
    queries += [(target["expr"], target.get("legendFormat", "")) for target in TARGETS]
    queries += [(GRAFANA["templating"]["list"][1]["query"], "")]
    for query, text in queries:
        labels = {"job", "instance"}  # Prometheus adds these.
        for name, matchers in re.findall(r"((?:disagg_|vllm:)\w+)(\{.*?\})?", query):
            found = [sample.labels for sample in samples if sample.name == name]
            unknown += [name] * (not found)
            labels = labels.union(*found)
            for label, value in re.findall(r'(\w+)[=!~]+"([^$]*?)"', matchers):
                known = {each.get(label) for each in found}
                unknown += [(name, label, each) for each in value.split("|") if each not in known]
        used = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        used += re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", text)
        unknown += [(query, label) for label in used if label not in labels]
    assert not unknown


def test_each_alert_fires_for_a_lasting_fault_and_not_for_a_passing_one():
    promtool("check", "rules", "--lint-fatal", "alerts.yaml")
    promtool("test", "rules", "alerts.test.yaml")
    tested = (DEPLOY / "alerts.test.yaml").read_text()
    assert all(f'alertname="{rule["alert"]}"' in tested for rule in RULES)


def test_every_panels_query_parses(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    rules = [{"record": f"query:{at}", "expr": query} for at, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "panels.yaml")
