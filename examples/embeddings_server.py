"""Serves OpenAI's embeddings endpoint on loopback, with FastAPI and uvicorn.

FastAPI runs each request in a thread, and the encoder merges those that come at once.
"""

import argparse
import base64
from typing import Annotated, Literal

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import jax_fused_bert as fb


class Request(BaseModel):
    input: str | Annotated[list[str], Field(min_length=1, max_length=2048)]
    model: str
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


def make_app(encoder: fb.TextEncoder, name: str) -> FastAPI:
    app = FastAPI()
    # A web page could otherwise reach loopback through a name of its own.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.post("/v1/embeddings")
    def embeddings(request: Request) -> JSONResponse:
        if request.model != name:
            return refusal(404, f"This server has only the model {name}.")
        if request.dimensions is not None and not 0 < request.dimensions <= encoder.dimension:
            return refusal(400, f"dimensions must be from 1 to {encoder.dimension}.")
        texts = [request.input] if isinstance(request.input, str) else request.input
        options = {"normalize_embeddings": True, "show_progress_bar": False}
        try:
            rows = encoder.encode(texts, truncate_dim=request.dimensions, **options)
        except ValueError as error:
            return refusal(400, str(error))
        as_text = request.encoding_format == "base64"
        values = [base64.b64encode(row).decode() for row in rows] if as_text else rows.tolist()
        data = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(values)]
        tokens = len(encoder.tokenize(texts, packed=True)["input_ids"])
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "model": name, "usage": usage})

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="all-MiniLM-L6-v2")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    encoder = fb.TextEncoder(arguments.model)
    encoder.warm_up()
    uvicorn.run(make_app(encoder, arguments.model), host="127.0.0.1", port=arguments.port)
