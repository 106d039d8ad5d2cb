// Node runs this before codex-acp. It mends what the adapter's versions before 2.13 tell codex,
// for which they have no setting. In any other program it does nothing.
import childProcess from "node:child_process";
import { readdirSync, readFileSync, realpathSync } from "node:fs";
import { createRequire, syncBuiltinESMExports } from "node:module";
import { join } from "node:path";

const PROVIDER_FIELDS = ["name", "base_url", "wire_api", "env_key", "requires_openai_auth"];

function adapterVersion() {
  try {
    const manifest = join(realpathSync(process.argv[1]), "../../package.json");
    const { name, version } = JSON.parse(readFileSync(manifest));
    return name === "@agentclientprotocol/codex-acp" ? version.split(".").map(Number) : null;
  } catch {
    return null; // It is no script in a package, and so not the adapter.
  }
}

function givenConfig() {
  return JSON.parse(process.env.CODEX_CONFIG || "{}");
}

// The adapter gives CODEX_CONFIG to each conversation, but not to codex as a whole. Codex would
// demand a login although it has a key, and resume a conversation at OpenAI's own address.
function providerArguments() {
  const config = givenConfig();
  const name = config.model_provider;
  if (!name) return [];
  const provider = config.model_providers?.[name] ?? {};
  const fields = PROVIDER_FIELDS.filter((field) => field in provider);
  const settings = fields.map((field) => [`model_providers.${name}.${field}`, provider[field]]);
  settings.push(["model_provider", name]);
  return settings.flatMap(([key, value]) => ["-c", `${key}=${JSON.stringify(value)}`]);
}

// Inside our sandbox, root cannot mount another /proc. Codex 0.153 does without one, but knows
// that failure only in the words of its own bubblewrap, and would rather use the system's.
function withOwnBubblewrap(env) {
  if (process.platform !== "linux" || process.getuid() !== 0) return env;
  try {
    const resolve = createRequire(realpathSync(process.argv[1])).resolve;
    const vendor = join(resolve(`@openai/codex-linux-${process.arch}/package.json`), "../vendor");
    const resources = join(vendor, readdirSync(vendor)[0], "codex-resources");
    return { ...env, PATH: `${resources}:${env.PATH}` };
  } catch {
    return env; // It was installed without a codex of its own.
  }
}

function mend(request, major) {
  const params = request.params;
  // To make up a title, it shows the prompt to another model, in a conversation that has none of
  // our settings. Codex refuses a method that it does not know, and the adapter then gives up.
  if (request.method === "thread/start" && params.ephemeral) request.method = "no/title";
  // It stops listening to a fork that it has just made, and then never hears the fork's turns end.
  if (request.method === "thread/unsubscribe") request.method = "thread/read";
  if (params?.config?.mcp_servers) {
    // A session's servers take the place of those entries of ours that turn a folder's off.
    params.config.mcp_servers = { ...givenConfig().mcp_servers, ...params.config.mcp_servers };
    // Before 2.0 it does not wait for them, and a turn would go without one that is slow to start.
    if (major < 2) params.config.mcp_optional_startup_grace_ms ??= 20_000;
  }
  // Before 2.0, the mode "read-only" lets codex edit the folder without asking.
  const asks = params?.approvalPolicy === "on-request" && params.approvalsReviewer === "user";
  if (major < 2 && request.method === "turn/start" && asks) {
    params.sandboxPolicy = { type: "readOnly", networkAccess: false };
  }
  return request;
}

function mendCodex(major) {
  const spawn = childProcess.spawn;
  childProcess.spawn = (program, args, options) => {
    if (!args?.includes?.("app-server")) return spawn(program, args, options);
    const env = withOwnBubblewrap(options.env);
    const codex = spawn(program, [...args, ...providerArguments()], { ...options, env });
    const write = codex.stdin.write.bind(codex.stdin);
    codex.stdin.write = (line, ...rest) => {
      const request = mend(JSON.parse(line), major);
      return write(`${JSON.stringify(request)}\n`, ...rest);
    };
    return codex;
  };
  syncBuiltinESMExports();
}

// The bridge refuses such a version unless its first reply says that it has been mended.
function announce() {
  const write = process.stdout.write;
  process.stdout.write = (chunk, ...rest) => {
    const reply = Buffer.from(chunk).toString();
    const marked = reply.replace('"agentCapabilities":{', '$&"mendedByAcpBridge":true,');
    if (marked !== reply) process.stdout.write = write;
    return write.call(process.stdout, Buffer.from(marked), ...rest);
  };
}

const version = adapterVersion();
if (version) {
  // The agent's own commands must not inherit this file.
  process.env.NODE_OPTIONS = process.env.NODE_OPTIONS.replace(/ ?--import=data:\S+#acp-bridge/, "");
  const [major, minor] = version;
  if (major < 2 || (major === 2 && minor < 13)) {
    mendCodex(major);
    announce();
  }
}
