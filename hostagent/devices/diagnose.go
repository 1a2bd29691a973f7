package devices

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// DiagnoseIOS says what a host agent with this environment can do with Xcode, or
// what is wrong and how to fix it. One that shares devices needs no runtime.
func DiagnoseIOS(ctx context.Context, env []string, sharing bool) (string, error) {
	sorts, err := newTools(env, "").simulatorSorts(ctx)
	switch {
	case sharing && (err == nil || errors.Is(err, errNoRuntime)):
		return "simctl answers", nil
	case err != nil:
		return "", err
	}
	return describe(sorts, "simulator"), nil
}

// DiagnoseAndroid is [DiagnoseIOS] for the Android SDK. One that shares needs only adb.
func DiagnoseAndroid(ctx context.Context, env []string, sharing bool) (string, error) {
	t := newTools(env, "")
	listing, err := t.probeADB(ctx)
	switch {
	case err != nil:
		return "", fmt.Errorf(`%w; set ANDROID_HOME to an Android SDK that has the package "platform-tools"`, err)
	case sharing && strings.Contains(listing, "\tunauthorized"):
		return "", errors.New("a phone has not authorised this computer; unlock it and accept the USB debugging prompt")
	case sharing:
		return "adb answers", nil
	}
	sorts, err := t.emulatorSorts()
	if err != nil {
		return "", err
	}
	if _, err := t.run(ctx, invocation{tool: "avdmanager", args: []string{"list", "target"}}); err != nil {
		return "", fmt.Errorf("%w; it needs Java 17 or later, so install a JDK and set JAVA_HOME", err)
	}
	if _, err := t.run(ctx, invocation{tool: "emulator", args: []string{"-accel-check"}}); err != nil {
		return "", fmt.Errorf("%w; on Linux give this user /dev/kvm, and in a virtual machine turn nested virtualisation on", err)
	}
	return describe(sorts, "emulator"), nil
}

func describe(sorts []sort, noun string) string {
	return fmt.Sprintf("the default %s is %s (of %d on offer)", noun, sorts[0].offer.ID, len(sorts))
}
