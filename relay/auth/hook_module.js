// Runs an agent-device auth hook for the relay. Calls arrive on stdin and results
// leave on descriptor 3, a line of JSON each, so the hook may print what it likes.
const [path, name, maxLine] = process.argv.slice(1);
const results = new (require("node:net").Socket)({ fd: 3, readable: false });
const send = (message) => results.write(JSON.stringify(message) + "\n");

const loaded = import(require("node:url").pathToFileURL(path).href).then((module) => {
  if (typeof module[name] !== "function") throw new Error(`its export "${name}" is not a function`);
  return module[name];
});
loaded.catch((error) => {
  console.error(`cannot load ${path}: ${error?.message ?? error}`);
  process.exit(1);
});

async function answer({ id, input }) {
  try {
    const result = { id, verdict: await (await loaded)(input) };
    // A hook may quote its caller. The relay would end this process, and others' calls, over a longer line.
    if (Buffer.byteLength(JSON.stringify(result)) >= maxLine) throw new Error("a result of more than 64 KiB");
    send(result);
  } catch (error) {
    send({ id, error: `it threw ${String(error).slice(0, 500)}` });
  }
}

// Not readline, which also splits at the U+2028 that JSON may hold.
let partial = "";
process.stdin.setEncoding("utf8").on("data", (text) => {
  const lines = text.split("\n");
  lines[0] = partial + lines[0];
  partial = lines.pop();
  for (const line of lines) answer(JSON.parse(line));
});

// The relay replaces a process that falls silent: its hook is stuck in a loop.
setInterval(() => send({}), 1000);

// A signal to the whole group must not stop us while the relay drains its requests.
process.on("SIGINT", () => {}).on("SIGTERM", () => {});
process.stdin.on("end", () => process.exit(0));
