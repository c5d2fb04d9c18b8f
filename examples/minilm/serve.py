"""An ordinary FastAPI server, which knows nothing of cpulaunch. `POST /embed` takes {"text": "..."}."""

import uvicorn
from fastapi import FastAPI
from model import embed
from pydantic import BaseModel

app = FastAPI()


class Query(BaseModel):
    text: str


@app.get("/health")
async def health() -> str:
    return "ok"


# With `async`, the server works on one request at a time. Each already uses all of the process's cores.
@app.post("/embed")
async def embedding(query: Query) -> list[float]:
    return embed(query.text)


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000, log_level="warning")
