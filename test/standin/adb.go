package standin

import (
	"fmt"
	"strings"
)

func adb(m Mac, args words) error {
	switch args.at(0) {
	case "version", "--version":
		fmt.Println("Android Debug Bridge version 1.0.41")
	case "start-server":
	case "devices":
		fmt.Println("List of devices attached")
		for i, d := range m.Devices(Android) {
			fmt.Printf("%s\tdevice product:sdk_gphone64 model:sdk_gphone64 device:emu64 transport_id:%d\n", d.ID(), i+1)
		}
	case "-s":
		d, ok := m.Find(Android, args.at(1))
		if !ok {
			return fmt.Errorf("adb: device '%s' not found", args.at(1))
		}
		return adbOn(d, args.from(2))
	default:
		return errUnhandled
	}
	return nil
}

func adbOn(d Device, args words) error {
	switch args.at(0) {
	case "shell", "exec-out":
		return shell(d, strings.Join(args.from(1), " "))
	case "emu":
		if args.begin("emu geo", "emu sms", "emu gsm", "emu finger") {
			fmt.Println("OK")
			return nil
		}
		return emulatorConsole(d, args.from(1))
	case "install":
		return installAPK(d, args.last())
	case "uninstall":
		return uninstallPackage(d, args.last())
	case "reverse":
		reverse(d, args.from(1))
	case "features":
		fmt.Println("shell_v2\ncmd")
	case "get-state":
		fmt.Println("device")
	case "pull":
		return pull(d, args.at(1), args.at(2))
	case "logcat":
		logcat(d, args)
	case "wait-for-device":
	default:
		return errUnhandled
	}
	return nil
}

const keyReverse = "reverse/"

// Reversed returns the host's end of the device's "adb reverse" for a socket
// such as "tcp:8081", or "".
func (d Device) Reversed(socket string) string { return d.Get(keyReverse+socket, "") }

func reverse(d Device, args words) {
	switch sockets := args.positional(); args.at(0) {
	case "--list":
		for _, socket := range namesIn(d.path(keyReverse)) {
			fmt.Println(d.ID(), socket, d.Reversed(socket))
		}
	case "--remove", "--remove-all":
		d.Delete(keyReverse + sockets.at(0))
	default:
		d.Set(keyReverse+sockets.at(0), sockets.at(1))
	}
}
