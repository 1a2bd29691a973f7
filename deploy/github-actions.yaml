# A workflow for .github/workflows/ of an app's repository. It stores no secret:
# the relay needs an OIDC rule for the repository instead (see docs/identity.md).
name: device test
on:
  push:
    branches: [main]

jobs:
  smoke:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      id-token: write
    env:
      RELAY: https://relay.example.com
      APP: com.example.app
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      - name: Install the tools
        run: |
          npm install -g agent-device@0.21.36
          go install github.com/device-relay/device-relay/cli/device-relay@latest
      - name: Build the app
        run: ./gradlew assembleDebug

      - name: Sign in to the pool
        run: device-relay login --relay "$RELAY" --github-env
      - name: Test on a device
        run: |
          agent-device install "$APP" app/build/outputs/apk/debug/app-debug.apk --platform android
          agent-device open "$APP"
          agent-device snapshot
          agent-device screenshot first-screen.png
      - name: Give the device back
        # Without the relay's URL, agent-device would start a daemon on the runner.
        if: always() && env.AGENT_DEVICE_DAEMON_BASE_URL
        run: agent-device close

      - uses: actions/upload-artifact@v4
        with:
          name: screenshots
          path: "*.png"
