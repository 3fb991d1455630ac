// Runs one command in a new agentOS VM, as if it were this process: same input, output, signals and exit.
// The command's stderr is descriptor 3, since agentOS writes its own log to 2.
import { writeSync } from "node:fs";
import { constants } from "node:os";
import { pathToFileURL } from "node:url";

const SIGNALS = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"];
const { library, argv, env, cwd, folders } = JSON.parse(process.env.SANDLOT_COMMAND);

// Blocks, so that a reader who is slow holds the command back.
function write(descriptor, bytes) {
  while (bytes.length > 0) {
    try {
      bytes = bytes.subarray(writeSync(descriptor, bytes));
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5);
    }
  }
}

async function run() {
  const { AgentOs, hostDirMount } = await import(pathToFileURL(library));
  const vm = await AgentOs.create({
    user: { uid: process.getuid(), gid: process.getgid() },
    mounts: folders.map((folder) => hostDirMount(folder, folder, { readOnly: false })),
  });
  const { pid } = await vm.process.spawn(argv[0], argv.slice(1), {
    cwd,
    env,
    onStdout: (bytes) => write(1, bytes),
    onStderr: (bytes) => write(3, bytes),
  });
  const tooLate = () => {};
  for (const signal of SIGNALS) process.on(signal, () => vm.process.signal(pid, signal).catch(tooLate));
  (async () => {
    for await (const bytes of process.stdin) await vm.process.writeStdin(pid, bytes);
    await vm.process.closeStdin(pid);
  })().catch(tooLate);
  const exit = await vm.process.wait(pid);
  await vm.dispose();
  return exit;
}

try {
  const { exitCode, signal } = await run();
  if (signal && signal !== "SIGUSR1") {
    process.removeAllListeners(signal);
    process.kill(process.pid, signal);
  }
  process.exit(exitCode ?? 128 + constants.signals[signal]);
} catch (error) {
  write(3, Buffer.from(`agentOS could not run ${argv[0]}: ${error.message}\n`));
  process.exit(127);
}
