// Loaded into each Node process of a stand-in Mac, ahead of its own code.
import fs from 'node:fs';
import path from 'node:path';

const mac = process.env.STANDIN_DIR;

// agent-device refuses Apple's tools on any other platform.
if (fs.existsSync(path.join(mac, 'bin', 'xcrun'))) {
  Object.defineProperty(process, 'platform', { value: 'darwin' });
}

// Tests find a daemon by this file.
if (process.argv[1]?.endsWith('daemon.js')) {
  fs.writeFileSync(path.join(mac, 'daemons', String(process.pid)), process.env.AGENT_DEVICE_STATE_DIR ?? '');
}

// A daemon outlives a killed host agent, but must not outlive its test.
setInterval(() => {
  try {
    process.kill(Number(fs.readFileSync(path.join(mac, 'owner'))), 0);
  } catch {
    process.kill(process.pid, 'SIGKILL');
  }
}, 250).unref();
