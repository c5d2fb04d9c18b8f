"""An ordinary FastAPI server of MiniLM on torch: `GET /embed` embeds 64 tokens."""

import models
from fastapi import FastAPI

request, app = models.load("minilm-torch"), FastAPI()


@app.get("/embed")
async def embed() -> list[float]:
    return request().last_hidden_state[0].mean(dim=0).tolist()
