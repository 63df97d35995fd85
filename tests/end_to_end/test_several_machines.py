"""A sampler on several machines: real SGLang in network namespaces, and the overlay that deploys it."""

import subprocess
import sys
from pathlib import Path

import pytest

from samebits.sglang_plugin.machines import Machines
from tests.support.pods import K8S, build, container_of, workloads


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_sampler_on_two_machines():
    tests = Path(__file__).with_name("on_two_machines.py")
    command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, "-m", "pytest", str(tests)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_overlay_has_a_pod_for_each_machine_and_opens_the_ranks_ports_to_no_other():
    objects = build(K8S / "overlays" / "multi-node-sampler")
    sampler = workloads(objects)["samebits-sampler"]
    container = container_of(sampler)
    flags = [flag.replace("$(POD_INDEX)", "0") for flag in container["args"][1:]]
    pods = sampler["spec"]["replicas"]
    assert Machines.from_flags(flags).count == pods
    assert f"--tp-size={pods * container['resources']['limits']['nvidia.com/gpu']}" in flags
    for service in ("samebits-sampler", "samebits-rendezvous"):
        selector = objects["Service", service]["spec"]["selector"]
        assert selector["statefulset.kubernetes.io/pod-name"] == "samebits-sampler-0"

    own_pods = {"matchLabels": {"app": "samebits-sampler"}}
    policies = [document["spec"] for (kind, _), document in objects.items() if kind == "NetworkPolicy"]
    rules = [rule for policy in policies if policy["podSelector"] == own_pods for rule in policy["ingress"]]
    beyond_http = [rule for rule in rules if rule.get("ports") != [{"port": "http"}]]
    assert beyond_http == [{"from": [{"podSelector": own_pods}]}]
