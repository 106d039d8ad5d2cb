"""A web service round one bridge. It has no login, so it listens on loopback only.

python web_service.py [--provider claude] [--port 8000]
"""

import argparse
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from acp_bridge import Bridge, BridgeError

STATUS = {"invalid_argument": 400, "unknown_model": 400, "session_closed": 400, "rate_limited": 429}


@asynccontextmanager
async def lifespan(app):
    async with Bridge(persist=False) as bridge:
        yield {"bridge": bridge, "sessions": {}}


def session_of(request):
    if session := request.state.sessions.get(request.path_params["id"]):
        return session
    raise HTTPException(404, "There is no such session.")


async def field(request, name):
    """The bridge checks the value. None is refused here, as it would clear a model."""
    try:
        value = (await request.json())[name]
    except (ValueError, KeyError, TypeError):
        value = None
    if value is None:
        raise HTTPException(400, f'Send a JSON object with "{name}".')
    return value


async def create(request):
    session = await request.state.bridge.create_session(request.app.state.provider, cwd=".")
    request.state.sessions[session.id] = session
    return JSONResponse({"id": session.id}, 201)


async def switch_model(request):
    # No need to ask whether the provider is running: if it is not, the status is "deferred".
    change = await session_of(request).set_model(await field(request, "model"))
    return JSONResponse({"status": change.status, "model": change.model})


async def prompt(request):
    result = await session_of(request).prompt(await field(request, "text"))
    return JSONResponse({"text": result.text, "model": result.model})


async def close(request):
    await session_of(request).close()
    return Response(status_code=204)


async def failed(request, error):
    return JSONResponse({"kind": error.kind, "message": str(error)}, STATUS.get(error.kind, 502))


app = Starlette(
    routes=[
        Route("/sessions", create, methods=["POST"]),
        Route("/sessions/{id}/model", switch_model, methods=["POST"]),
        Route("/sessions/{id}/prompt", prompt, methods=["POST"]),
        Route("/sessions/{id}/close", close, methods=["POST"]),
    ],
    exception_handlers={BridgeError: failed},
    lifespan=lifespan,
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--provider", default="fake")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    app.state.provider = arguments.provider
    uvicorn.run(app, host="127.0.0.1", port=arguments.port)
