"""The credentials of a kubeconfig's user: stored, or from a plugin or an auth provider."""

import asyncio
import base64
import json
import os
import shlex
import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE

import aiohttp
import msgspec

from stoker.protocol.errors import StokerError
from stoker.router.fleet.discovery.http import decode, reaching
from stoker.router.fleet.discovery.kubeconfig import (
    AuthProvider,
    Exec,
    User,
    convert,
    decode_base64,
)
from stoker.utils.files import read_text

_PLUGIN = "its credential plugin"
_ISSUER = "the OIDC issuer"
_EXPIRY_MARGIN_SECONDS = 300


@dataclass(frozen=True, repr=False)
class Login:
    authorization: str | None = None
    cert: str | None = None  # PEM
    key: str | None = None


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _Status


class _Gcp(msgspec.Struct, rename="kebab"):
    access_token: str = ""
    expiry: datetime | None = None
    cmd_path: str = ""
    cmd_args: str = ""


class _GcloudCredential(msgspec.Struct):
    access_token: str


class _GcloudAnswer(msgspec.Struct):
    credential: _GcloudCredential


class _Oidc(msgspec.Struct, rename="kebab"):
    id_token: str = ""
    refresh_token: str = ""
    client_id: str = ""
    client_secret: str = ""
    idp_issuer_url: str = ""
    idp_certificate_authority_data: str = ""


class _Claims(msgspec.Struct):
    exp: float = float("inf")


class _Issuer(msgspec.Struct):
    token_endpoint: str


class _Tokens(msgspec.Struct):
    id_token: str


async def log_in(user: User, folder: Path) -> Login:
    """`folder` holds the file that defines the user."""
    if user.auth_provider and (token := await _provider_token(user.auth_provider)):
        return Login(_bearer(token))
    if user.exec:
        return await _ask_plugin(user.exec, folder)
    if user.token:
        return Login(_bearer(str(user.token)))
    if user.token_file:
        return Login(_bearer(await asyncio.to_thread(read_text, folder / user.token_file)))
    if user.username is not None and user.password is not None:
        return Login(_basic(user.username, user.password))
    return Login()


def _bearer(token: str) -> str | None:
    if not (token := token.strip()).isprintable():
        raise StokerError("the token holds a line break or a control character")
    return f"Bearer {token}" if token else None


def _basic(name: object, password: object) -> str:
    return f"Basic {base64.b64encode(f'{name}:{password}'.encode()).decode()}"


async def _ask_plugin(plugin: Exec, folder: Path) -> Login:
    spec = {"interactive": False}
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {each.name: each.value for each in plugin.env or ()}
    variables["KUBERNETES_EXEC_INFO"] = json.dumps(request)
    # A bare name is looked for on PATH.
    program = str(folder / plugin.command) if os.sep in plugin.command else plugin.command
    output = await _run([program, *(plugin.args or ())], variables)
    answer = decode(output, _ExecCredential, _PLUGIN)
    if answer.api_version != plugin.api_version:
        raise StokerError(f"{_PLUGIN} speaks {answer.api_version}, not {plugin.api_version}")
    status = answer.status
    cert, key = status.client_certificate_data, status.client_key_data
    if bool(cert) != bool(key) or not (cert or status.token):
        raise StokerError(f"{_PLUGIN} must give a token, or a certificate with its key")
    return Login(_bearer(status.token or ""), cert, key)


async def _run(command: Sequence[str], variables: Mapping[str, str]) -> bytes:
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env={**os.environ, **variables}, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "its arguments or variables are invalid"
        raise StokerError(f"cannot run {_PLUGIN} {command[0]}: {cause}") from None
    try:
        output, complaint = await process.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            process.kill()
        raise
    if process.returncode:
        cause = complaint.decode(errors="replace").strip().partition("\n")[0]
        raise StokerError(f"{_PLUGIN} returned {process.returncode}: {cause}".removesuffix(": "))
    return output


async def _provider_token(provider: AuthProvider) -> str | None:
    """A renewed token is not written back to the file."""
    config, what = provider.config or {}, f"the auth-provider {provider.name}"
    if provider.name == "gcp":
        return await _gcp_token(convert(config, _Gcp, what))
    if provider.name == "oidc":
        return await _oidc_token(convert(config, _Oidc, what))
    return None


def _is_fresh(expires_at: float) -> bool:
    return time.time() < expires_at - _EXPIRY_MARGIN_SECONDS


async def _gcp_token(config: _Gcp) -> str:
    if config.access_token and (not config.expiry or _is_fresh(config.expiry.timestamp())):
        return config.access_token
    if not config.cmd_path:
        raise StokerError("the auth-provider gcp has no fresh access-token, and no cmd-path")
    try:
        arguments = shlex.split(config.cmd_args)
    except ValueError:
        raise StokerError("cmd-args has an unclosed quote") from None
    output = await _run([config.cmd_path, *arguments], {})
    return decode(output, _GcloudAnswer, _PLUGIN).credential.access_token


async def _oidc_token(config: _Oidc) -> str:
    if config.id_token and _is_fresh(_jwt_expiry(config.id_token)):
        return config.id_token
    if not (config.refresh_token and config.idp_issuer_url):
        raise StokerError("renewing the id-token needs a refresh-token and an idp-issuer-url")
    ca = decode_base64(config.idp_certificate_authority_data, "idp-certificate-authority-data")
    try:
        tls = await asyncio.to_thread(ssl.create_default_context, cadata=ca or None)
    except (OSError, TypeError):
        raise StokerError("idp-certificate-authority-data holds no certificate") from None
    discovery = f"{config.idp_issuer_url.rstrip('/')}/.well-known/openid-configuration"
    form = {"grant_type": "refresh_token", "refresh_token": config.refresh_token}
    headers = {"Authorization": _basic(config.client_id, config.client_secret)}
    with reaching(_ISSUER):
        async with aiohttp.ClientSession(trust_env=True) as session:
            issuer = decode(await _body(await session.get(discovery, ssl=tls)), _Issuer, _ISSUER)
            response = await session.post(
                issuer.token_endpoint, data=form, headers=headers, ssl=tls, allow_redirects=False
            )
            return decode(await _body(response), _Tokens, _ISSUER).id_token


async def _body(response: aiohttp.ClientResponse) -> bytes:
    async with response:
        if response.status != 200:
            raise StokerError(f"{_ISSUER} answered {response.status}")
        return await response.read()


def _jwt_expiry(token: str) -> float:
    try:
        _, payload, _ = token.split(".")
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{payload}=="), type=_Claims).exp
    except (ValueError, msgspec.DecodeError):
        raise StokerError("the id-token is not a JWT") from None
