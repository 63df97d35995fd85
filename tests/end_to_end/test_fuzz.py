"""Seeded fuzzing. Whatever comes, the answer is a result or a clear refusal: no crash, no hang, no INTERNAL."""

import copy
import gzip
import hashlib
import json
import random
from collections import Counter
from dataclasses import replace

import grpc
import httpx
import numpy as np
import pytest

from parity_service.replay.replayer import Replayer
from parity_service.rollouts import files as rollout_files
from samebits.errors import SamebitsError
from samebits.kernels import select
from samebits.loading.checkpoint import json_digest
from samebits.program import Program
from samebits.testing.stack import Stack, wait_for
from samebits_client import ModelInput, ParityClient, SamplingParams, ServiceClient, ServiceError, TokenMasks
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from samebits_client.v1 import gate_pb2, model_pb2, parity_pb2, sampling_pb2, trainer_pb2
from tests.support import tiny
from tests.support.marks import full
from tests.support.mutations import damage_bytes, damage_message, damaged_json
from tests.support.sessions import checkpoint_folder

pytestmark = pytest.mark.parametrize("effort", [1, full(15)])

CLEAR_CODES = {
    "OK",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
    "ABORTED",
    "DATA_LOSS",
}
RPCS = {
    method.name: (module, method)
    for module in (trainer_pb2, sampling_pb2, model_pb2, parity_pb2, gate_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
PARITY_RPCS = ("Replay", "Gate")
CALLS_IN_A_ROUND = {"Forward": 12, "ForwardBackward": 12, "Replay": 12, "Gate": 1}  # 4 of any other
LOSS_OPTIONS = {
    "ppo": {"dual_clip": {"number": 3}},
    "drgrpo": {"beta": {"number": 1}},
    "opd": {"mode": {"text": "reverse"}},
    "value_loss": {"clip_range": {"number": 1}},
    "cross_entropy": {},
    "sao": {},
    "cispo": {},
    "custom": {},
}
HIDDEN_SIZE = tiny.QWEN3["hidden_size"]


@pytest.fixture(scope="module")
def limited_trainer(model, servers):
    """A trainer whose limits keep any valid request small."""
    limits = ["--max-sequence-length", 24, "--max-rank", 16, "--max-sessions", 9999]
    with Stack() as stack:
        server = stack.start("trainer", model, "--sampler", servers.sampler.url, *limits)
        wait_for(server)
        yield server


@pytest.fixture(scope="module")
def rollout(service):
    """A short rollout with every optional field that a dense model has."""
    params = SamplingParams(max_tokens=4, top_k=5, seed=0, ignore_eos=True, record_kept_sets=True)
    params = replace(params, frequency_penalty=0.5, repetition_penalty=1.2, logit_bias={7: 3.0}, min_new_tokens=2)
    (sampled,) = service.create_sampling_client().sample(ModelInput.from_ints([4, 5]), 1, params).result().sequences
    supports = TokenMasks.from_token_ids([None, None, *sampled.kept_sets[2:]])
    return replace(sampled, hidden_states=np.ones((4, HIDDEN_SIZE), np.float32), large_kept_sets=supports)


def datum_with_every_field(rollout):
    datum = rollout.to_datum(1.0).to_proto()
    length = 5
    for field in (datum.returns, datum.old_values, datum.ref_logprobs, datum.teacher_logprobs, datum.logprob_gradients):
        field.extend([-1.0] * length)
    datum.teacher_hidden_states.width = HIDDEN_SIZE
    datum.teacher_hidden_states.bfloat16 = bytes(2 * length * HIDDEN_SIZE)
    return datum


def valid_requests(client, rollout, adapter_folder, loss):
    """Open a session, and return for each RPC the fields of the messages of one valid call."""
    session = client.create_lora_training_client(rank=2, seed=0, value_head=True)
    digest = client.upload_adapter(adapter_folder)
    path = session.save_state("a").result().path
    session.forward_backward([rollout.to_datum(1.0)], "ppo").result()

    call = {"session_id": session.session_id}
    work = {"data": [datum_with_every_field(rollout)], "loss_fn": loss, "loss_fn_config": LOSS_OPTIONS[loss]}
    sample = {"adapter_digest": digest, "prompt_ids": [4, 5], "num_samples": 1, "max_tokens": 2}
    sample["sampling"] = rollout.sampling.to_proto()
    files = [{"name": name, "data": (adapter_folder / name).read_bytes()} for name in (CONFIG_FILE, WEIGHTS_FILE)]
    return {
        "CreateSession": [{"config": {"rank": 2}}],
        "ListSessions": [{}],
        "GetModel": [{}],
        "GetTokenizer": [{}],
        "ListCheckpoints": [{}],
        "ResumeSession": [{"call": call}],
        "CloseSession": [{"call": call}],
        "OptimStep": [{"call": call}],
        "Publish": [{"call": call}],
        "Forward": [{"call": call, "work": work}],
        "ForwardBackward": [{"call": call, "work": work}],
        "SaveState": [{"call": call, "name": "b"}],
        "LoadState": [{"call": call, "path": path}],
        "DeleteCheckpoint": [{"path": path}],
        "Sample": [sample],
        "StreamSample": [{"request": sample}],
        "GetSamplers": [{"adapter_digest": digest}],
        "ComputeLogprobs": [{"adapter_digest": digest, "tokens": [4, 5, 6]}],
        "UploadAdapter": [{"chunk": file} for file in files],
        "DownloadAdapter": [{"adapter_digest": digest}],
        "DownloadModel": [{"adapter_digest": digest, "max_shard_bytes": 100000}],
        "Replay": [{"rollouts": [rollout.to_proto()]}],
        "Gate": [{"probes": ["top-p"], "read_only": True}],
    }


def damaged_messages(noise, rpc_name, valid_fields):
    module, method = RPCS[rpc_name]
    message_class = getattr(module, method.input_type.name)
    messages = [message_class(**copy.deepcopy(fields)) for fields in valid_fields]
    for _ in range(noise.randint(1, 2)):
        damage_message(noise, noise.choice(messages))
    call = getattr(messages[0], "call", None)
    if call is not None:
        call.after = call.call_id if call.after else call.after  # any other id would rightly be awaited for a minute
    return messages


def send(noise, channel, rpc_name, messages):
    """Make the call, now and then with damaged bytes too. Returns the name of its status, which must be a clear one."""
    data = [message.SerializeToString() for message in messages]
    if noise.random() < 0.1:
        data[0] = damage_bytes(noise, data[0])
    _module, method = RPCS[rpc_name]
    rpc = channel.stream_stream(f"/{method.containing_service.full_name}/{rpc_name}")(iter(data), timeout=90)
    try:
        list(rpc)
    except grpc.RpcError as error:
        description = f"{rpc_name}: {error.details()}\n{messages}"[:3000]
        assert error.code().name in CLEAR_CODES, description
        assert error.details(), description
    return rpc.code().name


def test_every_rpc_answers_a_damaged_request_clearly(effort, limited_trainer, servers, rollout, adapters):
    client = ServiceClient(limited_trainer.address, retry_seconds=0)
    parity = ParityClient(servers.parity.address, retry_seconds=0)
    noise = random.Random(effort)
    workers = limited_trainer.workers
    close_session_last = sorted(RPCS, key=lambda name: name == "CloseSession")
    codes = Counter()
    for _ in range(10 * effort):
        valid = valid_requests(client, rollout, adapters["head"], loss=noise.choice(list(LOSS_OPTIONS)))
        assert valid.keys() == RPCS.keys()
        for rpc_name in close_session_last:
            channel = parity.channel if rpc_name in PARITY_RPCS else client.channel
            for _ in range(CALLS_IN_A_ROUND.get(rpc_name, 4)):
                messages = damaged_messages(noise, rpc_name, valid[rpc_name])
                if rpc_name == "Gate" and not messages[0].probes:
                    continue  # that would run the whole gate
                codes[send(noise, channel, rpc_name, messages)] += 1
    print(codes.total(), "calls:", dict(codes))
    assert codes["OK"] > 100
    assert codes["INVALID_ARGUMENT"] > 100
    assert limited_trainer.workers == workers
    assert httpx.get(f"{servers.sampler.url}/health", timeout=60).is_success


def write_damaged_checkpoint(noise, folder, manifest, tensors):
    """Half of the damaged files get their right checksums, as if another program had written them."""
    damage = noise.choice(["tensors, after their checksum", "tensors", "manifest", "manifest, after its checksum"])
    stored = damage_bytes(noise, tensors) if damage.startswith("tensors") else tensors
    digest = hashlib.sha256(stored if damage == "tensors" else tensors).hexdigest()
    (folder / f"{digest}.safetensors").write_bytes(stored)

    manifest = damaged_json(noise, manifest) if damage == "manifest" else manifest | {"tensors_sha256": digest}
    if isinstance(manifest, dict):
        manifest = manifest | {"checksum": json_digest(manifest)}
    text = json.dumps(manifest).encode()
    if damage == "manifest, after its checksum":
        text = damage_bytes(noise, text)
    (folder / "manifest.json").write_bytes(text)
    return text


def test_a_damaged_checkpoint_is_listed_and_is_loaded_or_clearly_refused(effort, limited_trainer):
    client = ServiceClient(limited_trainer.address, retry_seconds=0)
    session = client.create_lora_training_client(rank=1, target_modules=["lm_head"], value_head=True)
    path = session.save_state("fuzzed").result().path
    folder = checkpoint_folder(limited_trainer, path)
    tensors = next(folder.glob("*.safetensors")).read_bytes()
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]

    noise = random.Random(effort)
    count = 200 * effort
    refusals = 0
    for _ in range(count):
        manifest_text = write_damaged_checkpoint(noise, folder, manifest, tensors)
        assert [checkpoint.path for checkpoint in client.list_checkpoints(session.session_id)] == [path]
        try:
            client.create_training_client_from_state_with_optimizer(path).close()
        except ServiceError as error:
            assert error.code().name in CLEAR_CODES, f"{error}\n{manifest_text}"
            refusals += 1
    print(f"{count} checkpoints, {refusals} refused")
    assert refusals > count * 0.7


def damaged_rollouts_file(noise, lines):
    line = noise.choice(lines)
    if noise.random() < 0.7:
        line = damaged_json(noise, line)
    encode = noise.choice([bytes, bytes, gzip.compress, lambda text: text.decode().encode("utf-16")])
    data = encode(json.dumps(line).encode())
    return damage_bytes(noise, data) if noise.random() < 0.3 else data


def test_a_damaged_rollouts_file_is_replayed_or_clearly_refused(effort, model, servers, rollout, tmp_path):
    request = {"input_ids": [[4, 5]], "sampling_params": {"max_new_tokens": 2, "top_p": 0.9}, "return_logprob": True}
    exchange = {"request": request, "response": httpx.post(f"{servers.sampler.url}/generate", json=request).json()}
    replayer = Replayer(Program(str(model), select("cpu")).load(), None)
    vocabulary = tiny.QWEN3["vocab_size"]
    context_length = tiny.QWEN3["max_position_embeddings"]
    file = tmp_path / "rollouts"

    noise = random.Random(effort)
    count = 1000 * effort
    refusals = 0
    for _ in range(count):
        file.write_bytes(damaged_rollouts_file(noise, [rollout.to_json(), exchange]))
        try:
            for chunk in rollout_files.read(
                str(file), with_logprobs=True, vocabulary=vocabulary, context=context_length
            ):
                replayer.replay([record.rollout for record in chunk], "", head_only=noise.random() < 0.2)
        except SamebitsError:
            refusals += 1
    print(f"{count} files, {refusals} refused")
    assert count * 0.3 < refusals < count * 0.9
