"""The samebits SDK. It follows Tinker's names and habits, and needs no torch."""

from samebits_client.advantages import compute_skip_observation_gae, explained_variance
from samebits_client.channel import Tls
from samebits_client.connection import APIFuture, ServiceError, SessionRestoredError
from samebits_client.data import Datum, ModelInput, SampledSpan, TensorData
from samebits_client.parity import ParityClient, Replayed, ReplayResult
from samebits_client.rollouts import Fingerprint, Rollout, SamplingParams, episode_to_datum
from samebits_client.sampling import SampleResponse, SamplingClient
from samebits_client.service import ServiceClient
from samebits_client.training import AdamParams, ForwardBackwardOutput, TrainingClient
from samebits_client.verdict import Difference, Outcome, RouteDifference, Verdict

__all__ = [
    "APIFuture",
    "AdamParams",
    "Datum",
    "Difference",
    "Fingerprint",
    "ForwardBackwardOutput",
    "ModelInput",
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
    "TrainingClient",
    "Verdict",
    "compute_skip_observation_gae",
    "episode_to_datum",
    "explained_variance",
]
