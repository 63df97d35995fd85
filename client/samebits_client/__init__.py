"""The samebits SDK: sample, train and replay over gRPC. It follows Tinker's names and habits, and needs no torch.

`ServiceClient` connects to a trainer. It creates a `TrainingClient` for each session, which publishes its weights to a
`SamplingClient`. That gives `Rollout`s, which become the `Datum`s of the next training step. `ParityClient` connects to
the parity service, which replays rollouts and gives a `Verdict` on their bits.
"""

from samebits_client.advantages import compute_skip_observation_gae, explained_variance
from samebits_client.channel import Tls
from samebits_client.chat_completions import OpenAIEndpoint
from samebits_client.data import Datum, ModelInput, SampledSpan, TensorData
from samebits_client.errors import ServiceError, SessionRestoredError
from samebits_client.fingerprint import Fingerprint
from samebits_client.futures import APIFuture
from samebits_client.parity import ParityClient, Replayed, ReplayResult
from samebits_client.rollouts import Rollout, episode_to_datum
from samebits_client.sampling import SampleResponse, SamplingClient
from samebits_client.sampling_params import SamplingParams
from samebits_client.service import ServiceClient
from samebits_client.token_masks import TokenMasks
from samebits_client.top_logprobs import TopLogprobs
from samebits_client.training import AdamParams, ForwardBackwardOutput, OptimStepOutput, TrainingClient
from samebits_client.turns import turns_to_datums
from samebits_client.verdict import Difference, Outcome, RouteDifference, Verdict

__all__ = [
    "APIFuture",
    "AdamParams",
    "Datum",
    "Difference",
    "Fingerprint",
    "ForwardBackwardOutput",
    "ModelInput",
    "OpenAIEndpoint",
    "OptimStepOutput",
    "Outcome",
    "ParityClient",
    "ReplayResult",
    "Replayed",
    "Rollout",
    "RouteDifference",
    "SampleResponse",
    "SampledSpan",
    "SamplingClient",
    "SamplingParams",
    "ServiceClient",
    "ServiceError",
    "SessionRestoredError",
    "TensorData",
    "Tls",
    "TokenMasks",
    "TopLogprobs",
    "TrainingClient",
    "Verdict",
    "compute_skip_observation_gae",
    "episode_to_datum",
    "explained_variance",
    "turns_to_datums",
]
