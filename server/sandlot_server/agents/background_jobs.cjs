// For agents that run on Node or Bun, and wait until a command's output is closed. A job that the command
// leaves in the background holds that open, so here the output ends once the command has exited and is quiet.
const { ChildProcess } = require("node:child_process");
const { PassThrough } = require("node:stream");

const QUIET_MS = 200;
const AT_MOST_MS = 2000; // for a job that never stops printing

const spawn = ChildProcess.prototype.spawn;
ChildProcess.prototype.spawn = function (options) {
  const result = spawn.call(this, options);
  if (options.args?.includes("-c") && this.stdout && this.stderr) endOutputWithCommand(this);
  return result;
};

function endOutputWithCommand(child) {
  let lastOutput = 0;
  const pipes = ["stdout", "stderr"].map((name) => {
    const [pipe, copy] = [child[name], new PassThrough()];
    pipe.pipe(copy);
    pipe.on("data", () => (lastOutput = Date.now()));
    pipe.on("error", () => copy.end());
    Object.defineProperty(child, name, { value: copy, configurable: true });
    return [pipe, copy];
  });

  // The agent hears of the end once, and after it has been handed the last of the output.
  const emit = child.emit.bind(child);
  let timer;
  let closed = false;
  function close(...status) {
    if (closed) return;
    closed = true;
    clearInterval(timer);
    for (const [pipe, copy] of pipes) {
      pipe.unpipe(copy);
      pipe.resume(); // a job that wrote to a closed pipe would die
      copy.end();
    }
    setImmediate(() => emit("close", ...status));
  }
  child.emit = (event, ...status) => {
    if (event === "close") return close(...status), true;
    if (event === "exit") {
      const exited = Date.now();
      timer = setInterval(() => {
        const now = Date.now();
        if (now - Math.max(exited, lastOutput) >= QUIET_MS || now - exited >= AT_MOST_MS) close(...status);
      }, QUIET_MS / 4);
    }
    return emit(event, ...status);
  };
}
