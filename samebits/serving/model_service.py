"""ModelService, which both servers have: the base model's description and tokenizer, and adapters in and out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator

import grpc

from samebits import adapters
from samebits.adapters.model_files import DEFAULT_SHARD_BYTES, FilePart, model_files
from samebits.errors import NotFoundError
from samebits.models import components
from samebits.program import Program
from samebits.runtime.hub import TOKENIZER_FILES, has_tokenizer
from samebits.serving import uploads
from samebits.serving.adapter_store import AdapterStore
from samebits_client.adapter_files import to_chunks
from samebits_client.features import FEATURES
from samebits_client.v1 import model_pb2 as pb
from samebits_client.v1 import model_pb2_grpc
from samebits_client.v1.types_pb2 import FileChunk


async def _in_chunks(parts: Iterator[FilePart]) -> AsyncIterator[FileChunk]:
    """Cut files up for gRPC. Reading them may wait for the disk, so a thread does it."""
    chunks = (chunk for part in parts for chunk in to_chunks({part.name: part.data}))
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


class ModelService:
    """The service of proto/samebits/v1/model.proto. `store` returns the adapter store of the present call's owner."""

    def __init__(self, program: Program, store: Callable[[], AdapterStore], *, max_adapter_mib: int) -> None:
        self._program = program
        self._max_adapter_mib = max_adapter_mib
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
        store = self._store()
        weights = await asyncio.to_thread(store.write, [])
        try:
            chunks = (request.chunk async for request in requests)
            config = await uploads.receive(chunks, weights, max_mib=self._max_adapter_mib)
            adapter = await asyncio.to_thread(adapters.parse, weights, config=config, program=self._program)
        finally:
            await asyncio.to_thread(weights.unlink)
        digest = await asyncio.to_thread(store.put, adapter)
        return pb.UploadAdapterResponse(adapter_digest=digest)

    async def DownloadAdapter(
        self, request: pb.DownloadAdapterRequest, context: object
    ) -> AsyncIterator[pb.DownloadAdapterResponse]:
        """Stream a stored adapter as the two files of a PEFT folder."""
        files = await asyncio.to_thread(self._store().peft_files, request.adapter_digest)
        parts = (FilePart(name, data) for name, file in files.items() for data in file.parts)
        async for chunk in _in_chunks(parts):
            yield pb.DownloadAdapterResponse(chunk=chunk)

    async def DownloadModel(
        self, request: pb.DownloadModelRequest, context: object
    ) -> AsyncIterator[pb.DownloadModelResponse]:
        """Stream the model under a stored adapter, or under none, as a Hugging Face checkpoint."""
        version = None
        if request.adapter_digest:
            version = await asyncio.to_thread(self._store().get, request.adapter_digest)
        parts = model_files(self._program, version, shard_bytes=request.max_shard_bytes or DEFAULT_SHARD_BYTES)
        async for chunk in _in_chunks(parts):
            yield pb.DownloadModelResponse(chunk=chunk)
