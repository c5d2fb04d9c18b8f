"""A worker of memory.py: FastAPI, which runs each request's model call in a thread of its pool."""

import resource
import sys

import models
import uvicorn
from fastapi import FastAPI

loader, (_, size), _ = models.MODELS[sys.argv[1]]
model = loader()
app = FastAPI()


@app.get("/infer")
def infer(batch: int) -> dict:
    model(batch, size)
    return {}


@app.get("/usage")
async def usage() -> dict:
    own = resource.getrusage(resource.RUSAGE_SELF)
    with open("/proc/self/status") as status:
        sizes = {line.split(":")[0]: int(line.split()[1]) / 1024 for line in status if line.startswith("Vm")}
    return {"faults": own.ru_minflt, "cpu": own.ru_utime + own.ru_stime, "now": sizes["VmRSS"], "peak": sizes["VmHWM"]}


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
