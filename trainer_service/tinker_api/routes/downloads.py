"""Downloads of an exported adapter. Tinker's tools fetch its files without their key, so each link is signed."""

import asyncio
import hmac
import json
import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from samebits.errors import InvalidInputError, UnauthenticatedError
from samebits.sampler.client import in_chunks
from samebits.serving.access import OWNER
from samebits_client.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from trainer_service.tinker_api import names
from trainer_service.tinker_api.account import Account, Caller
from trainer_service.tinker_api.route import KEYLESS, Route
from trainer_service.tinker_api.routes.checkpoints import CHECKPOINT, timestamp
from trainer_service.tinker_api.schemas import Json

router = APIRouter(prefix="/api/v1", route_class=Route)

_LINK_SECONDS = 3600


class _Link(BaseModel):
    """The query of a link to one file."""

    owner: str
    path: str
    file: str
    expires: int  # in seconds since 1970
    signature: str = ""

    def right_signature(self, key: bytes) -> str:
        signed = json.dumps([self.owner, self.path, self.file, self.expires])
        return hmac.new(key, signed.encode(), "sha256").hexdigest()


async def _exported_digest(account: Account, path: str) -> str:
    checkpoint = await account.trainer.checkpoint_info(path)
    if not checkpoint.adapter_digest:
        raise InvalidInputError(f"{path} is a training checkpoint; export an adapter with save_weights_external")
    return checkpoint.adapter_digest


@router.get(f"{CHECKPOINT}/external_weights_urls")
async def get_external_weights_urls(run_id: str, kind: str, name: str, request: Request, account: Caller) -> Json:
    path = names.our_path_of(run_id, kind, name)
    await _exported_digest(account, path)
    expires = int(time.time()) + _LINK_SECONDS
    urls = {}
    for file in (CONFIG_FILE, WEIGHTS_FILE):
        link = _Link(owner=account.owner, path=path, file=file, expires=expires)
        link.signature = link.right_signature(request.app.state.signing_key)
        urls[file] = str(request.url_for("download").include_query_params(**link.model_dump()))
    return {"urls": urls, "expires": timestamp(expires)}


@router.get("/download", tags=[KEYLESS])
async def download(link: Annotated[_Link, Query()], request: Request) -> Response:
    right_signature = link.right_signature(request.app.state.signing_key)
    if not hmac.compare_digest(link.signature.encode(), right_signature.encode()) or link.expires < time.time():
        raise UnauthenticatedError("this link is not valid: it lasts an hour, and until the trainer restarts")
    OWNER.set(link.owner)
    account: Account = request.app.state.accounts()
    digest = await _exported_digest(account, link.path)
    files = await asyncio.to_thread(account.trainer.adapter_store().peft_files, digest)
    file = files[link.file]
    headers = {"Content-Length": str(file.size)}
    return StreamingResponse(in_chunks(file.parts), headers=headers, media_type="application/octet-stream")
