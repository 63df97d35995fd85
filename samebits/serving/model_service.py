"""ModelService, which both servers have: the base model's description and tokenizer, and adapters in and out."""

import asyncio
from collections.abc import AsyncIterator, Callable

import grpc

from samebits import adapters
from samebits.adapters.model_files import DEFAULT_SHARD_BYTES, model_files
from samebits.errors import ExhaustedError, InvalidInputError, NotFoundError
from samebits.models import components
from samebits.program import Program
from samebits.runtime.hub import TOKENIZER_FILES, has_tokenizer
from samebits.serving.adapter_store import AdapterStore
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE, from_chunks, to_chunks
from samebits_client.features import FEATURES
from samebits_client.v1 import model_pb2 as pb
from samebits_client.v1 import model_pb2_grpc
from samebits_client.v1.types_pb2 import FileChunk

MAX_ADAPTER_BYTES = 8 << 30


class ModelService:
    """The service of proto/samebits/v1/model.proto. `store` returns the adapter store of the present call's owner."""

    def __init__(self, program: Program, store: Callable[[], AdapterStore]) -> None:
        self._program = program
        self._store = store
        self._description = pb.GetModelResponse(
            name=program.name,
            fingerprint=program.fingerprint.to_proto(),
            vocabulary_size=program.model.vocabulary,
            context_length=program.model.context_length,
            sites=program.lora_targets,
            # Clients train all that are listed by default, so "all" is not among them.
            components=[name for name in program.components if name != components.ALL],
            features=FEATURES,
        )

    def add_to(self, server: grpc.aio.Server) -> None:
        """Have a gRPC server answer with this service."""
        model_pb2_grpc.add_ModelServiceServicer_to_server(self, server)  # type: ignore[arg-type]

    async def GetModel(self, request: pb.GetModelRequest, context: object) -> pb.GetModelResponse:
        """Describe the base model."""
        return self._description

    async def GetTokenizer(
        self, request: pb.GetTokenizerRequest, context: object
    ) -> AsyncIterator[pb.GetTokenizerResponse]:
        """Stream the tokenizer's files, with the config by which transformers chooses its class."""
        folder = self._program.checkpoint.folder
        if not has_tokenizer(folder):
            raise NotFoundError(f"the model '{self._program.name}' has no tokenizer; it works with token ids alone")
        paths = [folder / name for name in ("config.json", *TOKENIZER_FILES)]
        files = {path.name: path.read_bytes() for path in paths if path.exists()}
        for chunk in to_chunks(files):
            yield pb.GetTokenizerResponse(chunk=chunk)

    async def UploadAdapter(
        self, requests: AsyncIterator[pb.UploadAdapterRequest], context: object
    ) -> pb.UploadAdapterResponse:
        """Receive a PEFT adapter, check it against the model, and store it under its digest."""
        chunks = []
        received_bytes = 0
        async for request in requests:
            chunk = request.chunk
            chunks.append(chunk)
            received_bytes += len(chunk.data) + len(chunk.name) + 1  # so that endless empty chunks reach the limit too
            if received_bytes > MAX_ADAPTER_BYTES:
                raise ExhaustedError(f"the adapter is over the limit of {MAX_ADAPTER_BYTES >> 30} GiB")
        digest = await asyncio.to_thread(self._store_adapter, chunks)
        return pb.UploadAdapterResponse(adapter_digest=digest)

    async def DownloadAdapter(
        self, request: pb.DownloadAdapterRequest, context: object
    ) -> AsyncIterator[pb.DownloadAdapterResponse]:
        """Stream a stored adapter as the two files of a PEFT folder."""
        files = await asyncio.to_thread(self._store().peft_files, request.adapter_digest)
        for chunk in to_chunks(files):
            yield pb.DownloadAdapterResponse(chunk=chunk)

    async def DownloadModel(
        self, request: pb.DownloadModelRequest, context: object
    ) -> AsyncIterator[pb.DownloadModelResponse]:
        """Stream the model under a stored adapter, or under none, as a Hugging Face checkpoint."""
        version = None
        if request.adapter_digest:
            version = await asyncio.to_thread(self._store().get, request.adapter_digest)
        parts = model_files(self._program, version, shard_bytes=request.max_shard_bytes or DEFAULT_SHARD_BYTES)
        while part := await asyncio.to_thread(next, parts, None):
            for chunk in to_chunks({part.name: part.data}):
                yield pb.DownloadModelResponse(chunk=chunk)

    def _store_adapter(self, chunks: list[FileChunk]) -> str:
        files = from_chunks(chunks)
        if files.keys() != {CONFIG_FILE, WEIGHTS_FILE}:
            raise InvalidInputError(f"an adapter is the files {CONFIG_FILE} and {WEIGHTS_FILE}, not {sorted(files)}")
        adapter = adapters.parse(files[WEIGHTS_FILE], config=files[CONFIG_FILE], program=self._program)
        return self._store().put(adapter.digest, adapter.to_bytes(self._program.name))
