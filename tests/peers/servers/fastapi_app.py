"""`python fastapi_app.py HOST PORT`, and the application for `fastapi run`, hypercorn and granian."""

import os
import sys
import time

import uvicorn
from fastapi import FastAPI

app = FastAPI()


@app.get("/")
def who():
    time.sleep(0.01)
    return {"pid": os.getpid()}


if __name__ == "__main__":
    uvicorn.run(app, host=sys.argv[1], port=int(sys.argv[2]), log_level="warning")
