"""The connection under `ServiceClient` and `ParityClient`, with the calls that both servers answer."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

import grpc
from google.protobuf.message import Message

from samebits_client.adapter_files import (
    CONFIG_FILE,
    PICKLED_WEIGHTS_FILE,
    WEIGHTS_FILE,
    only_a_pickle,
    read_chunks,
    to_chunks,
    write_chunks,
)
from samebits_client.channel import Tls, open_channel
from samebits_client.errors import (
    REQUEST_ID_KEY,
    STEP_KEY,
    ServiceError,
    SessionRestoredError,
    run_retriably,
    service_error,
)
from samebits_client.features import FEATURES
from samebits_client.futures import APIFuture, P, awaited, queued, threaded
from samebits_client.v1 import model_pb2, model_pb2_grpc

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The errors and the futures are part of this module's interface too.
__all__ = [
    "REQUEST_ID_KEY",
    "SPLIT_BYTES",
    "STEP_KEY",
    "APIFuture",
    "Connection",
    "P",
    "ServiceError",
    "SessionRestoredError",
    "awaited",
    "queued",
    "service_error",
    "split",
    "threaded",
]

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_PARTIAL_DOWNLOAD = ".samebits-partial-"  # the start of a hidden folder's name
_ABANDONED_SECONDS = 600

SPLIT_BYTES = 16 << 20  # a batch larger than this is sent as several calls
_MAX_CONCURRENT_CALLS = 256
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


def split(messages: Iterable[M]) -> Iterator[list[M]]:
    """Split a batch into parts that are each small enough for one call.

    Args:
        messages: The batch's datums or rollouts, as protobuf messages.

    Yields:
        Consecutive parts of at most `SPLIT_BYTES`, or of one message. An empty batch has one empty part.
    """
    part: list[M] = []
    part_bytes = 0
    for message in messages:
        message_bytes = message.ByteSize()  # asked only once, since it serialises the message
        if part and part_bytes + message_bytes > SPLIT_BYTES:
            yield part
            part = []
            part_bytes = 0
        part.append(message)
        part_bytes += message_bytes
    yield part


def _remove_partial_downloads(folder: Path, *, idle_seconds: float) -> None:
    """Remove what killed downloads have left. One that was written to more recently may still be running."""
    for partial in folder.glob(f"{_PARTIAL_DOWNLOAD}*"):
        with contextlib.suppress(OSError):  # It has just ended, or it is another user's.
            last_written = max(path.stat().st_mtime for path in (partial, *partial.iterdir()))
            if not idle_seconds or time.time() - last_written > idle_seconds:
                shutil.rmtree(partial)


class Connection:
    """A channel to one server. In a `with` block, it is closed at the block's end.

    Args:
        address: The server's `host:port`.
        retry_seconds: For how long a call is tried again while the server is unavailable.
        token: The bearer token. By default it is read from `SAMEBITS_CLIENT_TOKEN`.
        tls: The TLS files. By default they come from `Tls.from_environment`.
        timeout: Each call's deadline, in seconds. After one expires, use `ServiceError.retry`.

    Attributes:
        address: The server's `host:port`.
        channel: The gRPC channel, which also serves the generated stubs.
    """

    def __init__(
        self,
        address: str,
        retry_seconds: float = 30.0,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float | None = None,
    ) -> None:
        self.address: str = address
        self.channel: grpc.Channel = open_channel(address, token=token, tls=tls, timeout=timeout)
        self._retry_seconds = retry_seconds
        self._model_stub = model_pb2_grpc.ModelServiceStub(self.channel)
        self._pool = ThreadPoolExecutor(max_workers=_MAX_CONCURRENT_CALLS, thread_name_prefix="samebits")
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._features: set[str] = set()  # those that the server has been seen to have

    def call(self, rpc: Callable[[Any], T], request: object) -> T:
        """Make one call of a generated stub, and try it again while the server is unavailable.

        Args:
            rpc: The stub's method.
            request: Its request.

        Returns:
            The server's reply.

        Raises:
            ServiceError: If the call fails, or the server stays unavailable for `retry_seconds`.
        """
        give_up_at = None
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                return rpc(request)
            except grpc.RpcError as error:
                if give_up_at is None:
                    give_up_at = time.monotonic() + self._retry_seconds
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() >= give_up_at:
                    raise service_error(error) from None
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def submit(self, job: Callable[[], T]) -> APIFuture[T]:
        """Run a function on one of the connection's threads.

        Args:
            job: The function.

        Returns:
            A future of its result.
        """
        return APIFuture(self._pool.submit(job))

    def submit_retriable(self, job: Callable[[], T]) -> APIFuture[T]:
        """Run a function on one of the connection's threads, so that `ServiceError.retry` can run it again.

        Args:
            job: A function that is safe to repeat.

        Returns:
            A future of its result.
        """
        return self.submit(lambda: run_retriably(self._pool, job))

    def get_model_info(self) -> model_pb2.GetModelResponse:
        """Describe the server's base model.

        Returns:
            Its `name`, `fingerprint`, `vocabulary_size` and `context_length`, the target modules that LoRA can adapt
                (`sites`), and the `components` that a full-parameter session can train.

        Raises:
            ServiceError: If the call fails.
        """
        return self.call(self._model_stub.GetModel, model_pb2.GetModelRequest())

    def require_features(self, needed: set[str]) -> None:
        """Check that the server reads some fields, before they are sent. An older one would drop them in silence.

        Args:
            needed: Names from `features.FEATURES`.

        Raises:
            ServiceError: `UNIMPLEMENTED` if the server lacks one.
        """
        if needed <= self._features:
            return
        self._features = set(self.get_model_info().features)
        missing = needed - self._features
        if missing:
            raise ServiceError(
                grpc.StatusCode.UNIMPLEMENTED,
                f"the server at {self.address} is of an older release, which would ignore {FEATURES[min(missing)]}",
            )

    def upload_adapter(self, folder: str | Path) -> str:
        """Send an adapter to the server, to sample, replay or train from it.

        Args:
            folder: A PEFT folder, with `adapter_config.json` and `adapter_model.safetensors`.

        Returns:
            The adapter's digest, which names it from now on. The same weights always get the same digest.

        Raises:
            OSError: If one of the two files cannot be read.
            ServiceError: `INVALID_ARGUMENT` if the adapter does not fit the model, or cannot be served exactly.
                `RESOURCE_EXHAUSTED` if it is over the server's `--max-adapter-mib`.
        """
        config = Path(folder, CONFIG_FILE).read_bytes()
        if Path(folder, PICKLED_WEIGHTS_FILE).exists() and not Path(folder, WEIGHTS_FILE).exists():
            raise FileNotFoundError(only_a_pickle(folder))

        def upload(_: object) -> model_pb2.UploadAdapterResponse:
            with Path(folder, WEIGHTS_FILE).open("rb") as weights:  # Each try needs a stream of its own.
                chunks = chain(to_chunks({CONFIG_FILE: config}), read_chunks(WEIGHTS_FILE, weights))
                return self._model_stub.UploadAdapter(model_pb2.UploadAdapterRequest(chunk=chunk) for chunk in chunks)

        return self.call(upload, request=None).adapter_digest

    def download_adapter(self, adapter_digest: str, folder: str | Path) -> Path:
        """Write an uploaded or published adapter as a PEFT folder.

        Args:
            adapter_digest: The adapter's digest.
            folder: Where to write its two files. The folder is made if need be.

        Returns:
            The folder.

        Raises:
            ServiceError: `NOT_FOUND` if the server does not hold that adapter.
        """
        request = model_pb2.DownloadAdapterRequest(adapter_digest=adapter_digest)
        return self._download(self._model_stub.DownloadAdapter, request, Path(folder))

    def download_model(self, adapter_digest: str, folder: str | Path, *, max_shard_bytes: int | None = None) -> Path:
        """Write the model under an adapter, or under full weights, as a Hugging Face checkpoint.

        Args:
            adapter_digest: Their digest, or `""` for the base model.
            folder: A new or empty folder. It gets its files only once all have arrived.
            max_shard_bytes: The size of a weights file, unless one tensor is larger. The default is 5 GB.

        Returns:
            The folder.

        Raises:
            FileExistsError: If the folder is not empty.
            ValueError: If `max_shard_bytes` is not positive.
            ServiceError: `NOT_FOUND` if the server does not hold that adapter.
        """
        if max_shard_bytes is not None and max_shard_bytes < 1:
            raise ValueError(f"max_shard_bytes must be positive, not {max_shard_bytes}")
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        _remove_partial_downloads(folder, idle_seconds=0)
        if any(folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty, and its files could be taken for the model's")
        request = model_pb2.DownloadModelRequest(adapter_digest=adapter_digest, max_shard_bytes=max_shard_bytes or 0)
        return self._download(self._model_stub.DownloadModel, request, folder)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Fetch the base model's tokenizer from the server, once. This needs transformers, but not torch.

        Returns:
            The tokenizer, with its chat template.

        Raises:
            ServiceError: `NOT_FOUND` if the model has no tokenizer.
        """
        if self._tokenizer is None:
            from transformers import AutoTokenizer

            with tempfile.TemporaryDirectory() as folder:
                self._download(self._model_stub.GetTokenizer, model_pb2.GetTokenizerRequest(), Path(folder))
                self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return self._tokenizer

    def _download(self, rpc: Callable[[Any], Iterable[Any]], request: Message, folder: Path) -> Path:
        """Write the files of a call that streams chunks. The folder gets them only once all have arrived."""

        def receive_files(request: Message) -> None:
            chunks = (reply.chunk for reply in rpc(request))
            first = list(islice(chunks, 1))  # A refusal comes now, and leaves no folder behind.
            folder.mkdir(parents=True, exist_ok=True)
            _remove_partial_downloads(folder, idle_seconds=_ABANDONED_SECONDS)
            with tempfile.TemporaryDirectory(prefix=_PARTIAL_DOWNLOAD, dir=folder) as partial:
                write_chunks(chain(first, chunks), Path(partial))
                for file in list(Path(partial).iterdir()):
                    file.replace(folder / file.name)

        self.call(receive_files, request)
        return folder

    get_model_info_async = threaded(get_model_info)
    """`get_model_info` as a coroutine, with the same result."""

    upload_adapter_async = threaded(upload_adapter)
    """`upload_adapter` as a coroutine, with the same arguments and result."""

    download_adapter_async = threaded(download_adapter)
    """`download_adapter` as a coroutine, with the same arguments and result. Cancelling does not stop it."""

    download_model_async = threaded(download_model)
    """`download_model` as a coroutine, with the same arguments and result. Cancelling does not stop it."""

    def close(self) -> None:
        """Close the channel, and end the calls that are under way. Sessions stay open on the server."""
        self._retry_seconds = 0
        self.channel.close()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()
