"""Where `verify` and `score` replay: in this process, or on a parity service."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Protocol

from grpc import StatusCode

from parity_service.options import connect
from samebits.errors import InvalidInputError
from samebits_client import Replayed, Rollout, ServiceError
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE, read_chunks
from samebits_client.v1 import model_pb2, model_pb2_grpc
from samebits_client.v1.types_pb2 import FileChunk

# RESOURCE_EXHAUSTED is the answer to a rollout or an adapter that is too large for the service.
_INPUT_ERROR_CODES = (StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED)


class Backend(Protocol):
    """A place to replay.

    Both methods raise `InvalidInputError` if the fault is in what they were given, so that other calls may succeed.
    """

    vocabulary_size: int
    context_length: int

    def add_adapter(self, path: Path) -> str:
        """Take a PEFT folder or a trainer's adapter file, and return its digest."""

    def replay(self, rollouts: Sequence[Rollout], adapter: str) -> Sequence[Replayed]:
        """Replay with an adapter that was added, or with the base model if the digest is empty."""


class LocalBackend:
    """Replays in this process, once `load` has been called."""

    def __init__(self, model: str, *, device: str, accumulator: str, head_only: bool, legacy_weights: bool) -> None:
        # torch takes seconds to import, and every command imports this module.
        from parity_service.replay.replayer import Replayer
        from samebits import adapters
        from samebits.kernels import select
        from samebits.program import Program

        kernels = select(device, accumulator or None)
        program = Program(model, kernels, head_only=head_only, legacy_weights=legacy_weights)

        @lru_cache(maxsize=1)  # an adapter is often used right after it was added
        def read_adapter(path: Path) -> adapters.Version:
            return adapters.read(path, program)

        def find_adapter(digest: str) -> adapters.Version:
            return read_adapter(self._adapter_paths[digest])

        self.vocabulary_size = program.model.vocabulary
        self.context_length = program.model.context_length
        self._accumulator = accumulator
        self._adapter_paths: dict[str, Path] = {}
        self._read_adapter = read_adapter
        self._replayer = Replayer(program, find_adapter)

    def load(self) -> None:
        """Read the base weights. That takes long, so the adapters are checked first."""
        self._replayer.program.load()

    def add_adapter(self, path: Path) -> str:
        digest = self._read_adapter(path).digest
        self._adapter_paths[digest] = path
        return digest

    def replay(self, rollouts: Sequence[Rollout], adapter: str) -> Sequence[Replayed]:
        return self._replayer.replay(rollouts, adapter, self._accumulator)


@contextmanager
def _as_input_error() -> Iterator[None]:
    """Turn the service's refusal of its input into the error that a local replay would raise."""
    try:
        yield
    except ServiceError as error:
        if error.code() in _INPUT_ERROR_CODES:
            raise InvalidInputError(error.details()) from error
        raise


class RemoteBackend:
    """Replays on a parity service, to which it uploads the adapters."""

    def __init__(self, address: str, *, accumulator: str, head_only: bool) -> None:
        self._client = connect(address)
        info = self._client.get_model_info()
        self.vocabulary_size = info.vocabulary_size
        self.context_length = info.context_length
        self._accumulator = accumulator
        self._head_only = head_only
        self._adapter_paths: dict[str, Path] = {}

    def add_adapter(self, path: Path) -> str:
        with _as_input_error():
            digest = self._upload_trainer_file(path) if path.is_file() else self._client.upload_adapter(path)
        self._adapter_paths[digest] = path
        return digest

    def replay(self, rollouts: Sequence[Rollout], adapter: str) -> Sequence[Replayed]:
        try:
            return self._replay_once(rollouts, adapter)
        except ServiceError as error:
            if error.code() != StatusCode.NOT_FOUND or not adapter:
                raise
        self.add_adapter(self._adapter_paths[adapter])  # the service keeps only the most recently used
        return self._replay_once(rollouts, adapter)

    def _upload_trainer_file(self, path: Path) -> str:
        stub = model_pb2_grpc.ModelServiceStub(self._client.channel)

        def upload(_request: object) -> model_pb2.UploadAdapterResponse:
            with path.open("rb") as file:
                no_config = FileChunk(name=CONFIG_FILE)  # the trainer's file has its config inside
                chunks = chain([no_config], read_chunks(WEIGHTS_FILE, file))
                return stub.UploadAdapter(model_pb2.UploadAdapterRequest(chunk=chunk) for chunk in chunks)

        return self._client.call(upload, None).adapter_digest

    def _replay_once(self, rollouts: Sequence[Rollout], adapter: str) -> Sequence[Replayed]:
        with _as_input_error():
            future = self._client.replay(rollouts, adapter, self._accumulator, head_only=self._head_only)
            return future.result().rollouts
