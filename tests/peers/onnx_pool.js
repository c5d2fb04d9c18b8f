// node onnx_pool.js MODEL: run a session with default options, and report its pool and its threads' masks.
const fs = require("fs");
const ort = require("onnxruntime-node");

const threads = () => fs.readdirSync("/proc/self/task");
const read = (thread, name) => fs.readFileSync(`/proc/self/task/${thread}/${name}`, "utf8");

// A thread pins itself first of all. Then it spins, for minutes in an emulator, and at last it sleeps.
function hasStarted(thread) {
  const fields = read(thread, "stat").split(") ")[1].split(" ");
  const [state, ticks] = [fields[0], Number(fields[11])];
  return state === "S" || ticks >= 30;
}

async function main() {
  await fs.promises.stat("."); // Starts Node's own pool, which is not to be counted.
  const before = threads();
  const session = await ort.InferenceSession.create(process.argv[2]);
  const added = threads().filter((thread) => !before.includes(thread));
  const { y } = await session.run({ x: new ort.Tensor("float32", [-1], [1]) });
  if (y.data[0] !== 0) throw new Error("wrong result");
  while (!added.every(hasStarted)) await new Promise((wake) => setTimeout(wake, 50));
  const masks = [process.pid, ...added].map((thread) => read(thread, "status").match(/Cpus_allowed_list:\s+(\S+)/)[1]);
  const rank = Number(process.env.CPULAUNCH_WORKER_RANK ?? 0);
  fs.writeSync(1, JSON.stringify({ rank, program: "node", pool: masks.length, masks }) + "\n");
}

main();
