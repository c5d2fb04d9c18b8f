// `node node_model.js`: serves on PORT, with no handling of TERM. The file MODEL says its version, or "crash".
const version = require("fs").readFileSync(process.env.MODEL, "utf8");
if (version === "crash") throw new Error("the weights are corrupt");
require("http")
  .createServer((request, response) => setTimeout(() => response.end(JSON.stringify({ pid: process.pid, version })), 10))
  .listen(process.env.PORT, "localhost");
