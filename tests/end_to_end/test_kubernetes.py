"""The manifests: a real API server accepts them, and their own commands and environments make a working system."""

import json
import subprocess

import grpc
import httpx
import pytest
import tinker
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from samebits.errors import UnavailableError
from samebits.runtime.processes import free_port
from samebits.testing.stack import Stack, wait_for
from samebits_client import ModelInput, ParityClient, SamplingParams, ServiceClient, SessionRestoredError, Tls
from samebits_client.v1 import trainer_pb2
from samebits_client.v1.trainer_pb2_grpc import TrainerServiceStub
from tests.support import tools
from tests.support.assertions import refused
from tests.support.data import unrelated
from tests.support.marks import full
from tests.support.pods import K8S, Cluster, build, claims_of, container_of, tool, workloads
from tests.support.processes import until
from tests.support.scenario import assert_parity, publish
from tests.tinker_api import helpers as tinker_helpers

OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())
PROMPT = ModelInput.from_ints([5, 9])
SIX_TOKENS = SamplingParams(max_tokens=6, ignore_eos=True)
METRICS_PORT = 9090
TINKER_PORT = 8000


def start_api_server(stack, folder, port):
    """Start etcd and Kubernetes' API server on loopback, in a folder with their tokens and keys. Returns the latter."""
    etcd_url = f"http://127.0.0.1:{free_port()}"
    etcd = [
        "etcd",
        "--data-dir=etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        "--token-auth-file=tokens",
        "--tls-cert-file=tls.crt",
        "--tls-private-key-file=tls.key",
        "--service-account-key-file=tls.crt",
        "--service-account-signing-key-file=tls.key",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",
    ]
    log = stack.enter_context((folder / "log").open("w"))
    for command in (etcd, api_server):
        process = subprocess.Popen(command, cwd=folder, env=tools.environment(), stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
    return process


@pytest.fixture(scope="module")
def kubectl(secrets, tmp_path_factory):
    """A function that runs kubectl against an API server of our own, which has the namespace and the secrets."""
    folder = tmp_path_factory.mktemp("apiserver")
    (folder / "tokens").write_text("test,admin,1,system:masters\n")
    for name in ("tls.crt", "tls.key"):
        (folder / name).symlink_to(secrets / name)
    port = free_port()
    flags = [f"--server=https://localhost:{port}", f"--certificate-authority={secrets}/ca.crt", "--token=test"]
    flags += ["--kubeconfig=/dev/null", f"--cache-dir={folder}", "--warnings-as-errors"]

    def run(*arguments, **options):
        return tool("kubectl", *flags, *arguments, **options)

    with Stack() as stack:
        api_server = start_api_server(stack, folder, port)
        until(lambda: api_server.poll() or run("get", "--raw=/readyz", check=False).returncode == 0, pause=0.3)
        assert api_server.poll() is None, (folder / "log").read_text()[-3000:]
        run("apply", "-f", K8S / "base" / "namespace.yaml")
        run("apply", "-k", secrets)
        yield run


def pod_of(name, workload):
    """Return the pod that a controller would make. Pod security is enforced on pods, and no controller runs here."""
    spec = workload["spec"]["template"]["spec"]
    claims = [{"name": claim, "persistentVolumeClaim": {"claimName": name}} for claim in claims_of(workload)]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "samebits"},
        "spec": spec | {"volumes": spec["volumes"] + claims},
    }


@pytest.mark.parametrize("overlay", [full(name) if name == "multi-node-sampler" else name for name in OVERLAYS])
def test_the_api_server_admits_each_overlay_at_the_restricted_level(kubectl, overlay):
    kubectl("apply", "--dry-run=server", "--validate=strict", "-k", K8S / "overlays" / overlay)
    found = workloads(build(K8S / "overlays" / overlay))
    assert len(found) == 4
    for name, workload in found.items():
        pod = pod_of(name, workload)
        kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod))
        assert container_of(workload)["securityContext"]["readOnlyRootFilesystem"]
        assert container_of(workload)["resources"]["limits"]["memory"]

    pod["spec"]["securityContext"]["runAsUser"] = 0
    as_root = kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod), check=False)
    assert "violates PodSecurity" in as_root.stderr


@pytest.mark.parametrize("name", ["sampler", full("trainer"), full("parity")])
def test_in_the_gpu_overlay_a_server_without_a_usable_gpu_fails(secrets, model, monkeypatch, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Stack() as stack:
        pod = Cluster(stack, secrets, model).start(build(K8S / "overlays" / "gpu"), f"samebits-{name}")
        with pytest.raises(UnavailableError, match="device 'cuda' was asked for, but"):
            wait_for(pod)


class Deployment:
    """The CPU overlay's three servers, as local processes."""

    def __init__(self, stack, secrets, model):
        self._secrets = secrets
        self.cluster = Cluster(stack, secrets, model)
        self.objects = build(K8S / "overlays" / "cpu")
        self.sampler = self.cluster.start(self.objects, "samebits-sampler")
        self.trainer = self.cluster.start(self.objects, "samebits-trainer")
        self.parity = self.cluster.start(self.objects, "samebits-parity")
        self.was_ready_at_once = self.is_ready("samebits-trainer")
        wait_for(self.sampler, self.trainer, self.parity)

    def _credentials(self, owner):
        return {"token": (self._secrets / f"{owner}.token").read_text(), "tls": Tls(self._secrets / "ca.crt")}

    def trainer_client(self, owner="user", pod=None, **overrides):
        address = f"localhost:{(pod or self.trainer).port}"
        return ServiceClient(address, retry_seconds=0, **self._credentials(owner) | overrides)

    def parity_client(self, owner="user", **overrides):
        return ParityClient(f"localhost:{self.parity.port}", retry_seconds=0, **self._credentials(owner) | overrides)

    def is_ready(self, name, index=0, objects=None):
        """Run a pod's readiness probe."""
        probe = container_of(workloads(objects or self.objects)[name])["readinessProbe"]
        pod = f"{name}-{index}"
        if "httpGet" in probe:
            port = self.cluster.ports[pod, probe["httpGet"]["port"]]
            return httpx.get(f"http://127.0.0.1:{port}{probe['httpGet']['path']}", timeout=30).is_success
        port = self.cluster.ports[pod, probe["grpc"]["port"]]
        try:
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError:
            return False
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    def metrics(self, pod):
        """Return a pod's Prometheus samples. A key is the metric's name and its labels' values, with spaces between."""
        text = httpx.get(f"http://127.0.0.1:{self.cluster.ports[pod.name, METRICS_PORT]}/metrics").text
        values = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                values[" ".join([sample.name.removeprefix("samebits_"), *sample.labels.values()])] = sample.value
        return values


@pytest.fixture(scope="module")
def deployed(secrets, model):
    with Stack() as stack:
        yield Deployment(stack, secrets, model)


def test_the_readiness_probes_pass_only_once_the_pods_serve(deployed):
    assert not deployed.was_ready_at_once
    for name in ("samebits-sampler", "samebits-trainer", "samebits-parity"):
        assert deployed.is_ready(name)


def test_the_pods_train_with_equal_bits_and_say_so_in_their_metrics(deployed):
    session = deployed.trainer_client().create_lora_training_client(rank=4)
    parity = deployed.parity_client()
    rollouts = publish(session, parity).sample(PROMPT, 2, SIX_TOKENS).result().sequences
    assert_parity(session, parity, rollouts)
    session.optim_step().result()
    session.forward([rollouts[0].to_datum()], "cross_entropy").result()  # its 6 tokens are stale now

    expected = {
        "compared_tokens_total": 18,
        "differing_tokens_total": 6,
        "stale_tokens_total": 6,
        "tokens_total sample": 12,
        "tokens_total forward_backward": 14,
        "tokens_total forward": 7,
        "tokens_per_second sample": 12 / 60,
        "step_seconds_count step": 1,
        "queue_depth": 0,
        "sessions": 1,
        "calls_total OK OptimStep": 1,
    }
    trainer_metrics = deployed.metrics(deployed.trainer)
    assert {name: trainer_metrics[name] for name in expected} == expected
    parity_metrics = deployed.metrics(deployed.parity)
    assert parity_metrics["compared_tokens_total"] == 12
    assert parity_metrics["differing_tokens_total"] == 0
    session.close()


def test_the_tinker_port_has_the_same_tls_owners_and_metrics(deployed, secrets, model, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secrets / "ca.crt"))
    url = f"https://localhost:{deployed.cluster.ports[deployed.trainer.name, TINKER_PORT]}"
    keys = {owner: f"tml-{(secrets / f'{owner}.token').read_text()}" for owner in ("user", "gate")}
    with tinker.ServiceClient(base_url=url, api_key=keys["user"]) as client:
        run = client.create_lora_training_client(str(model), rank=2).result()
        (sequence,) = tinker_helpers.sample(run.save_weights_and_get_sampling_client().result(), top_p=0.9)
        metrics = run.forward_backward([tinker_helpers.rl_datum(sequence)], "ppo").result().metrics
        assert metrics["fresh_tokens:sum"] == 8
        assert metrics["differing_tokens:sum"] == 0
        path = run.save_state("mine").result().path
        assert [session.details.name for session in deployed.trainer_client("user").list_sessions()] == ["tinker"]

        with tinker.ServiceClient(base_url=url, api_key=keys["gate"]) as other:
            with tinker_helpers.refused("there is no checkpoint"):
                other.create_training_client_from_state(path).result()
            others_run = other.create_lora_training_client(str(model), rank=2).result()
            with tinker_helpers.refused("was never sampled here"):
                others_run.forward([tinker_helpers.rl_datum(sequence)], "ppo").result()
        tinker.RestClient(base_url=url, api_key=keys["user"]).delete_checkpoint_from_tinker_path(path).result()
    with tinker_helpers.refused("the token is not valid"):
        tinker.RestClient(base_url=url, api_key="tml-anything").list_training_runs().result()
    assert deployed.metrics(deployed.trainer)["calls_total OK tinker.forward_backward"] == 1


def test_the_gate_job_passes(deployed):
    job = deployed.cluster.start(deployed.objects, "samebits-gate")
    assert job.child.process.wait(300) == 0, job.log.read_text()
    assert "PARITY" in job.log.read_text()


def test_nothing_is_served_without_its_key(deployed):
    for connect in (deployed.trainer_client, deployed.parity_client):
        with refused("UNAUTHENTICATED", "Bearer TOKEN"):
            connect(token="").get_model_info()
        with refused("UNAUTHENTICATED", "not valid"):
            connect(token="x" * 64).get_model_info()
        with refused("UNAVAILABLE"):
            connect(tls=None).get_model_info()
    assert httpx.get(f"{deployed.sampler.url}/server_info").status_code == 401
    assert httpx.delete(f"{deployed.sampler.url}/samebits/adapters/{'0' * 32}").status_code == 401


def test_a_token_sees_only_what_is_its_own(deployed, adapters):
    owner = deployed.trainer_client("user")
    session = owner.create_lora_training_client(rank=2)
    path = session.save_state("mine").result().path
    digest = session.save_weights_for_sampler("mine").result().adapter_digest
    assert path in [checkpoint.path for checkpoint in owner.list_checkpoints()]
    rollouts = owner.create_sampling_client().sample(PROMPT, 1, SIX_TOKENS).result().sequences
    owners_parity = deployed.parity_client("user")
    uploaded_digest = owners_parity.upload_adapter(adapters["mlp"])
    owners_parity.replay(rollouts, uploaded_digest).result()

    other = deployed.trainer_client("gate")
    others_parity = deployed.parity_client("gate")
    assert other.list_sessions() == []
    assert other.list_checkpoints() == []
    assert other.list_checkpoints(session.session_id) == []
    others_sampler = other.create_sampling_client(adapter_digest=digest)
    close_request = trainer_pb2.CloseSessionRequest(call={"session_id": session.session_id})
    for attempt in (
        lambda: TrainerServiceStub(other.channel).CloseSession(close_request),
        lambda: other.create_training_client_from_state(path),
        lambda: other.delete_checkpoint(path),
        lambda: other.create_lora_training_client(adapter_digest=digest),
        lambda: other.download_adapter(digest, "unused"),
        lambda: others_sampler.sample(PROMPT, 1, SIX_TOKENS).result(),
        lambda: others_sampler.compute_logprobs(PROMPT).result(),
        lambda: others_parity.replay(rollouts, uploaded_digest).result(),
    ):
        with refused("NOT_FOUND"):
            attempt()
    session.close()


def test_each_call_is_logged_under_its_request_id_and_no_key_is(deployed, secrets):
    client = deployed.trainer_client()
    stub = TrainerServiceStub(client.channel)
    stub.ListSessions(trainer_pb2.ListSessionsRequest(), metadata=[("x-request-id", "given")])
    with pytest.raises(grpc.RpcError) as caught:
        client.delete_checkpoint("two\nlines")

    entries = [json.loads(line) for line in deployed.trainer.log.read_text().splitlines() if line.startswith("{")]
    by_request_id = {entry.get("request_id"): entry for entry in entries}
    assert by_request_id["given"].items() >= {"method": "ListSessions", "owner": "user", "code": "OK"}.items()
    assert by_request_id[caught.value.request_id]["error"] == caught.value.details()
    logs = deployed.trainer.log.read_text() + deployed.sampler.log.read_text()
    for name in ("user.token", "key", "admin-key"):
        assert (secrets / name).read_text() not in logs


@pytest.mark.full
def test_a_trainer_drains_and_two_nodes_take_over_its_sessions(deployed):
    data = unrelated(60, length=250)
    session = deployed.trainer_client().create_lora_training_client(rank=4)
    session.forward_backward(data[:1], "cross_entropy")
    assert session.optim_step().result().metrics["saved_step"] == 0
    running = session.forward(data, "cross_entropy")
    until(lambda: deployed.metrics(deployed.trainer)["queue_depth"] == 1)
    deployed.trainer.child.process.terminate()
    until(lambda: not deployed.is_ready("samebits-trainer"))
    before = running.result().loss_fn_outputs[1]["logprobs"].tolist()
    assert deployed.trainer.child.process.wait(60) == 0

    objects = build(K8S / "overlays" / "multi-node")
    on_cpu = {"SAMEBITS_DEVICE": "cpu"}  # this overlay insists on GPUs
    nodes = [deployed.cluster.start(objects, "samebits-trainer", index, on_cpu) for index in range(2)]
    wait_for(nodes[0])
    until(lambda: all(deployed.is_ready("samebits-trainer", index, objects) for index in range(2)))
    session = deployed.trainer_client(pod=nodes[0]).get_training_client(session.session_id)
    with pytest.raises(SessionRestoredError):
        session.optim_step().result()
    assert session.resume() == 1
    assert session.forward(data[:2], "cross_entropy").result().loss_fn_outputs[1]["logprobs"].tolist() == before

    nodes[1].workers[0].kill()
    assert all(node.child.process.wait(60) != 0 for node in nodes), "each pod must end, for Kubernetes to restart it"
