"""sentence-transformers behind FastAPI, on the port in its argument. MODEL is the model's folder."""

import os
import sys

import uvicorn
from fastapi import FastAPI
from sentence_transformers import SentenceTransformer

app, MODEL = FastAPI(), os.environ["MODEL"]
model = SentenceTransformer(MODEL, device="cpu", local_files_only=True)


@app.get("/health")
async def health() -> str:
    return "ok"


@app.post("/embed")
async def embed(body: dict) -> dict:
    return {"model": os.path.basename(MODEL), "embedding": model.encode(body["text"]).tolist()}


uvicorn.run(app, port=int(sys.argv[1]), log_level="critical")
