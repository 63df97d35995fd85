"""A hook that makes an error about a grammar name the field that the caller sent.

The OpenAI routes turn `response_format` and tools into one of SGLang's own kinds of grammar, and SGLang's errors name
only that kind. In a stream, it would also report a grammar that does not compile after status 200.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from contextlib import aclosing
from functools import cache
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException

from samebits.errors import InvalidInputError
from samebits_client.sampling_params import GRAMMARS

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import GenerateReqInput
    from starlette.requests import Request

    from samebits.sglang_plugin.openai_routes import Answers

_log = logging.getLogger(__name__)

_NOT_COMPILED = re.compile(r"Failed to compile \w+ grammar: (?P<reason>.*)", re.DOTALL)
_NOT_ADMITTED = re.compile(rf"({'|'.join(GRAMMARS)}) (?P<reason>(needs|cannot) .*)")  # see `grammars.admit`
_SEVERAL = "Only one of json_schema"
_DEAD_END = "Grammar accept_token failed"  # it was given no mask, since that would have been empty
_XGRAMMAR_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")  # a time, and a place in its source
_LONGEST_REASON = 1000


def _field_sent(body: Mapping[str, Any]) -> str | None:
    """Return the field of a request's body that its grammar came from, unless that is in `sampling_params`."""
    tool_choice = body.get("tool_choice")
    choice_type = tool_choice.get("type") if isinstance(tool_choice, dict) else tool_choice
    if choice_type not in (None, "auto", "none"):
        return "tool_choice"
    response_format = body.get("response_format")
    if isinstance(response_format, dict) and response_format.get("type") != "text":
        return "response_format"
    if isinstance(body.get("text"), dict) and body["text"].get("format"):
        return "text.format"
    return next((name for name in (*GRAMMARS, "format", "tools") if body.get(name)), None)


def _renamed(message: str, field: str) -> str | None:
    """Return the message with the caller's field in it, or None if it is not about a grammar."""
    not_compiled = _NOT_COMPILED.match(message)
    if not_compiled:
        reason = _XGRAMMAR_LOG_PREFIX.sub("", not_compiled["reason"]).strip()[:_LONGEST_REASON]
        return f"{field} gives a grammar that does not compile: {reason}"
    not_admitted = _NOT_ADMITTED.match(message)
    if not_admitted:
        return f"{field} {not_admitted['reason']}"
    if message.startswith(_SEVERAL):
        return f"a request may have only one grammar, and this one has several: see {field}"
    if message.startswith(_DEAD_END):
        return f"{field} allows no token at some point of the output: the model's tokens cannot spell what it asks for"
    return None


def _grammar_kinds(request: GenerateReqInput) -> list[str]:
    given = request.sampling_params
    by_prompt = [params for params in (given if isinstance(given, list) else [given]) if isinstance(params, dict)]
    return [name for name in GRAMMARS if any(params.get(name) for params in by_prompt)]


def with_fields_named(answers: Answers, request: GenerateReqInput, http_request: Request | None) -> Answers:
    """Pass the engine's answers on. A fault of the grammar is raised as a ValueError, and so gets status 400."""
    kinds = _grammar_kinds(request)
    body = getattr(http_request, "_json", None)  # as the route parsed it
    if not isinstance(body, dict):
        body = {}
    if kinds:
        return _checked(answers, field=_field_sent(body) or " or ".join(kinds))
    if _has_strict_tool(body):
        _warn_of_strict_tools()
    return answers


def _has_strict_tool(body: Mapping[str, Any]) -> bool:
    tools = body.get("tools")
    if not isinstance(tools, list) or body.get("tool_choice") == "none":
        return False
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
    return any(isinstance(function, dict) and function.get("strict") for function in functions)


@cache
def _warn_of_strict_tools() -> None:
    """Warn once. Agent frameworks mark every tool as strict by default, so a refusal would stop them all."""
    _log.warning(
        "samebits: a request has a strict tool, but this server's --tool-call-parser has no grammar for a call that"
        " the model may choose, so its arguments are not held to the schema. tool_choice='required' does hold them"
    )


async def _checked(answers: Answers, field: str) -> Answers:
    """SGLang raises the error of a request that it has aborted, but in a stream it yields that as an answer."""
    try:
        async with aclosing(answers):
            async for item in answers:
                finish_reason = item["meta_info"].get("finish_reason") if isinstance(item, dict) else None
                if finish_reason:
                    _raise_if_about_grammar(finish_reason.get("message") or "", field)
                yield item
    except ValueError as error:
        _raise_if_about_grammar(str(error), field)
        raise
    except HTTPException as error:
        _raise_if_about_grammar(error.detail, field)
        raise


def _raise_if_about_grammar(message: str, field: str) -> None:
    renamed = _renamed(message, field)
    if renamed:
        raise InvalidInputError(renamed) from None
