package standin

import "fmt"

func androidTools() map[string]tool {
	return map[string]tool{"adb": adb}
}

// emulatorConsole answers "adb -s SERIAL emu ...".
func emulatorConsole(d Device, args words) error {
	if !args.begin("avd name") {
		return errUnhandled
	}
	fmt.Println(d.Name() + "\nOK")
	return nil
}
