"""The training parts of throughput.py: calls to the trainer service, beside the peers, and as the work grows."""

import math
import sys
from collections.abc import Sequence
from statistics import median

from common import (
    HAS_GPU,
    LORA_RANK,
    RANDOM,
    SEQUENCES,
    elapsed_seconds,
    peak_gib,
    random_tokens,
    report,
    report_seconds,
    steady_seconds,
)
from peer_jobs import Comparison, Cost, Job

from samebits.testing.stack import Server
from samebits_client import AdamParams, Datum, ModelInput, Rollout, SamplingParams, ServiceClient, TrainingClient

LENGTH = 2048 if HAS_GPU else 256
LONG_LENGTHS = (16384, 32768, 65536) if HAS_GPU else (2048,)
TOKENS = SEQUENCES * LENGTH  # in one call
REPLAY_TRIALS = 800


def new_session(trainer: Server) -> TrainingClient:
    """Start a session with LoRA on the same modules as the peer."""
    return ServiceClient(trainer.address).create_lora_training_client(rank=LORA_RANK, train_unembed=False)


def _trainer_peak_gib(trainer: Server) -> float:
    return peak_gib(trainer.workers[0].pid)


def _supervised_data(count: int, length: int = LENGTH) -> list[Datum]:
    sequences = [random_tokens(length + 1) for _ in range(count)]
    return [Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:]}) for tokens in sequences]


def _rl_datum(length: int) -> Datum:
    """Return an RL datum, three quarters of it sampled under top-p. Its tokens and logprobs are made up."""
    prompt = random_tokens(length // 4 + 1)
    completion = random_tokens(length - length // 4)
    logprobs = [-9.0] * len(completion)
    params = SamplingParams(temperature=0.8, top_p=0.95)
    advantage = RANDOM.gauss(mu=0, sigma=1)
    return Rollout(prompt, completion, logprobs, params).to_datum(advantage)


def _ragged_rl_data(tokens: int) -> list[Datum]:
    """Return RL datums of log-normal lengths, with this many tokens in all."""
    data = []
    tokens_left = tokens
    while tokens_left:
        drawn_length = int(RANDOM.lognormvariate(mu=-1, sigma=0.8) * LENGTH) + 8
        length = min(drawn_length, TOKENS, tokens_left)
        data.append(_rl_datum(length))
        tokens_left -= length
    return data


def _call_seconds(session: TrainingClient, data: list[Datum]) -> float:
    """Return the time until one forward_backward call answers."""
    return elapsed_seconds(lambda: session.forward_backward(data, "cross_entropy").result())


def _step_seconds(sessions: Sequence[TrainingClient], data: list[Datum], loss: str = "cross_entropy") -> float:
    """Return the time of a forward_backward call by each session at once, and then one optimizer step.

    A call can answer while a GPU is still in its backward pass. The step needs the gradient, and so waits for that.
    """

    def step() -> None:
        futures = [session.forward_backward(data, loss) for session in sessions]
        for future in futures:
            future.result()
        sessions[0].optim_step(AdamParams(learning_rate=0)).result()

    return elapsed_seconds(step)


def measure_first_call(trainer: Server) -> None:
    """Print how much longer a trainer's first training call takes than a later one. The trainer must be unused."""
    session = new_session(trainer)
    first, later = (_step_seconds([session], _ragged_rl_data(2 * TOKENS), "importance_sampling") for _ in range(2))
    print(f"the first training call after the start, beyond a later one: {first - later:.1f} s")
    print(*(line for line in trainer.log.read_text().splitlines() if "warm-up" in line))
    session.close()


def measure_call(trainer: Server) -> Comparison:
    """Measure one forward_backward call of short sequences."""
    session = new_session(trainer)
    data = _supervised_data(SEQUENCES)
    seconds = steady_seconds(lambda: session.forward_backward(data, "cross_entropy").result())
    memory = _trainer_peak_gib(trainer)
    session.close()

    def report_beside(peer: str, theirs: Cost) -> None:
        work = f"Forward and backward, {SEQUENCES} x {LENGTH:,} tokens"
        report(work, ours=TOKENS / seconds, peer=peer, theirs=TOKENS / theirs.seconds)
        report("Its peak memory", ours=memory, peer=peer, theirs=theirs.peak_gib, unit="GiB")

    return Comparison(Job(sequences=SEQUENCES, length=LENGTH), report_beside)


def measure_long_sequence(trainer: Server, length: int) -> Comparison:
    """Measure a step on one sequence far past the token budget. Its recomputation must keep a forward call's bits."""
    session = new_session(trainer)
    data = _supervised_data(count=1, length=length)
    scored = session.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"]
    trained = session.forward_backward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"]
    assert trained.to_numpy().tobytes() == scored.to_numpy().tobytes()
    session.optim_step(AdamParams(learning_rate=0)).result()
    seconds = _step_seconds([session], data)
    memory = _trainer_peak_gib(trainer)
    print(f"one sequence of {length:,} tokens: ours took {seconds:.2f} s in {memory:.1f} GiB", file=sys.stderr)
    session.close()

    def report_beside(peer: str, theirs: Cost) -> None:
        report_seconds(f"Training on one sequence of {length:,} tokens", ours=seconds, peer=peer, theirs=theirs.seconds)
        report("Its peak memory", ours=memory, peer=peer, theirs=theirs.peak_gib, unit="GiB")

    return Comparison(Job(sequences=1, length=length, with_optimizer=True, recomputes=True), report_beside)


def measure_publishing(trainer: Server) -> None:
    """Print how long a newly trained adapter takes to reach the sampler."""
    session = new_session(trainer)
    data = _supervised_data(count=1)
    times = []
    for _ in range(3):
        session.forward_backward(data, "cross_entropy")
        session.optim_step(AdamParams()).result()
        times.append(elapsed_seconds(session.save_weights_and_get_sampling_client))
    print(f"publishing a rank-{LORA_RANK} adapter until it serves: {median(times):.2f} s")
    session.close()


def _with_recorded_experts(session: TrainingClient, data: list[Datum]) -> list[Datum]:
    """Return the data with the experts that the sampler chooses for it, under the session's weights."""
    sampler = session.save_weights_and_get_sampling_client()
    params = SamplingParams(max_tokens=1, return_routed_experts=True)
    routed_data = []
    for datum in data:
        rollout = sampler.sample(datum.model_input, num_samples=1, sampling_params=params).result().sequences[0]
        routed_data.append(datum.with_inputs(routed_experts=rollout.routed_experts))
    return routed_data


def measure_routing_replay(trainer: Server) -> None:
    """For a mixture, print the cost of a call with recorded experts, relative to the same call without.

    A host's speed drifts by far more than the two differ, so each of many trials runs both, in random order.
    """
    target_modules = ServiceClient(trainer.address).get_model_info().sites
    if not any(".experts." in name for name in target_modules):
        return
    session = new_session(trainer)
    plain_data = _supervised_data(SEQUENCES)
    session.forward_backward(plain_data, "cross_entropy")
    session.optim_step(AdamParams())
    routed_data = _with_recorded_experts(session, plain_data)
    metrics = session.forward_backward(routed_data, "cross_entropy").result().metrics
    assert metrics["differing_experts:sum"] == 0

    variants = {"plain": plain_data, "routed": routed_data}
    plain_times = []
    ratios = []
    for _ in range(REPLAY_TRIALS):
        order = RANDOM.sample(list(variants), k=len(variants))
        seconds = {name: _call_seconds(session, variants[name]) for name in order}
        plain_times.append(seconds["plain"])
        ratios.append(seconds["routed"] / seconds["plain"])

    ratios.sort()
    middle = REPLAY_TRIALS // 2
    reach = math.isqrt(REPLAY_TRIALS)  # two standard deviations of the median's rank
    print(
        f"routing replay: {median(ratios):.3f} times a call of {1000 * median(plain_times):.0f} ms"
        f" (95% interval: {ratios[middle - reach - 1]:.3f} to {ratios[middle + reach]:.3f})"
    )
    session.close()


def _report_ragged_batches(session: TrainingClient, supervised_seconds: float) -> None:
    """Compare ten calls' worth of ragged RL data with as much uniform data, RL and supervised."""
    loss = "importance_sampling"
    tokens = 10 * TOKENS
    _step_seconds([session], [*_ragged_rl_data(2 * TOKENS), _rl_datum(TOKENS)], loss)  # compiles kernels
    ragged_seconds = median(_step_seconds([session], _ragged_rl_data(tokens), loss) for _ in range(3))
    uniform_data = [_rl_datum(LENGTH) for _ in range(10 * SEQUENCES)]
    peers = {
        "a uniform RL batch": _step_seconds([session], uniform_data, loss),
        "a uniform supervised one": supervised_seconds,
    }
    for peer, seconds in peers.items():
        work = "A ragged RL batch, of lengths not seen before"
        report(work, ours=tokens / ragged_seconds, peer=peer, theirs=tokens / seconds)


def measure_growth(trainer: Server) -> None:
    """Report how time and memory grow with more datums, ragged ones, and more sessions."""
    session = new_session(trainer)
    data = _supervised_data(SEQUENCES)
    _step_seconds([session], data)  # warms up
    one_call_seconds = median(_step_seconds([session], data) for _ in range(3))
    one_call_gib = _trainer_peak_gib(trainer)

    tenfold_seconds = _step_seconds([session], _supervised_data(10 * SEQUENCES))
    one_call_ms = 1000 * one_call_seconds
    report("Ten times the datums", ours=1000 * tenfold_seconds, peer="one call", theirs=one_call_ms, unit="ms")
    report("Its peak memory", ours=_trainer_peak_gib(trainer), peer="before", theirs=one_call_gib, unit="GiB")

    _report_ragged_batches(session, supervised_seconds=tenfold_seconds)

    sessions = [session] + [new_session(trainer) for _ in range(9)]
    report("Ten sessions at once", ours=1000 * _step_seconds(sessions, data), peer="one", theirs=one_call_ms, unit="ms")
    for open_session in sessions:
        open_session.close()
