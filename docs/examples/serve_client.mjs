// A Node client of `acp-bridge serve`: choose a model before anything runs, then stream an answer.
//
//     node serve_client.mjs [PROVIDER [MODEL [PROMPT]]]

import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

const [provider = "fake", model = "fake-large", content = "Hello"] = process.argv.slice(2);

const server = spawn("acp-bridge", ["serve", "--no-persist"], {
  stdio: ["pipe", "pipe", "inherit"],
});
const waiting = new Map();
let lastId = 0;

function send(message) {
  server.stdin.write(JSON.stringify({ jsonrpc: "2.0", ...message }) + "\n");
}

function call(method, params) {
  return new Promise((resolve, reject) => {
    waiting.set(++lastId, { resolve, reject });
    send({ id: lastId, method, params });
  });
}

function failAll(error) {
  for (const { reject } of waiting.values()) reject(error);
}

server.on("error", failAll);
server.stdin.on("error", failAll);
server.on("close", () => failAll(new Error("acp-bridge serve has ended.")));

createInterface({ input: server.stdout }).on("line", (line) => {
  const { id, method, params, result, error } = JSON.parse(line);
  if (method === "event" && params.event.kind === "text") {
    if (!params.event.parent_id) process.stdout.write(params.event.text); // not a sub-agent's
  } else if (method === "request_permission") {
    // Your own policy, or a question to your user, goes here.
    const granted = params.tool_call.tool_kind === "read";
    console.error(`${granted ? "Granted" : "Refused"}: ${JSON.stringify(params.tool_call.title)}`);
    send({ id, result: granted });
  } else if (!method && waiting.has(id)) {
    const { resolve, reject } = waiting.get(id);
    waiting.delete(id);
    if (error) reject(new Error(`${error.data.kind}: ${error.message}`));
    else resolve(result);
  }
});

try {
  const { session_id } = await call("create_session", { provider, cwd: ".", permissions: "ask" });
  console.error("Live:", await call("has_live_session", { session_id }));
  console.error("Change:", (await call("set_model", { session_id, model })).status);
  const result = await call("prompt", { session_id, content });
  process.stdout.write("\n");
  console.error(`Answered by ${result.model} (${result.model_evidence})`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  server.stdin.end(); // The server ends its providers, then exits.
}
