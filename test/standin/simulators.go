package standin

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	runtimePrefix    = "com.apple.CoreSimulator.SimRuntime."
	deviceTypePrefix = "com.apple.CoreSimulator.SimDeviceType."

	keyState      = "state"
	keyRuntime    = "runtime"
	keyDeviceType = "device-type"
	keyBooting    = "booting"
	keyRuntimes   = "runtimes/"

	stateBooted   = "Booted"
	stateShutdown = "Shutdown"
)

type deviceType struct {
	Identifier    string `json:"identifier"`
	Name          string `json:"name"`
	ProductFamily string `json:"productFamily"`
}

type simulatorRuntime struct {
	Identifier  string       `json:"identifier"`
	Name        string       `json:"name"`
	Platform    string       `json:"platform"`
	Version     string       `json:"version"`
	IsAvailable bool         `json:"isAvailable"`
	DeviceTypes []deviceType `json:"supportedDeviceTypes"`
}

func runtimeID(version string) string {
	return runtimePrefix + "iOS-" + strings.ReplaceAll(version, ".", "-")
}

func typeOf(model string) deviceType {
	return deviceType{deviceTypePrefix + strings.NewReplacer(" ", "-", "(", "", ")", "").Replace(model), model, strings.Fields(model)[0]}
}

// InstallRuntime lets simctl create simulators of an iOS version, such as "18.2",
// for models such as "iPhone 16". A Mac starts with none.
func (m Mac) InstallRuntime(version string, models ...string) {
	m.switches().Set(keyRuntimes+version, strings.Join(models, "\n"))
}

func (m Mac) runtimes() []simulatorRuntime {
	runtimes := []simulatorRuntime{}
	dir := filepath.Join(m.Dir, "switches", keyRuntimes)
	for _, version := range namesIn(dir) {
		runtime := simulatorRuntime{runtimeID(version), "iOS " + version, "iOS", version, true, nil}
		for _, model := range linesOf(filepath.Join(dir, version)) {
			runtime.DeviceTypes = append(runtime.DeviceTypes, typeOf(model))
		}
		runtimes = append(runtimes, runtime)
	}
	return runtimes
}

// Booted reports whether a simulator runs.
func (d Device) Booted() bool { return d.Get(keyState, stateBooted) == stateBooted }

// ShutDown stops a simulator.
func (d Device) ShutDown() { d.Set(keyState, stateShutdown) }

// listSimulators answers "simctl list [devices|runtimes|devicetypes] -j".
func listSimulators(m Mac, only string) error {
	type simulator struct {
		UDID        string `json:"udid"`
		Name        string `json:"name"`
		State       string `json:"state"`
		IsAvailable bool   `json:"isAvailable"`
		DeviceType  string `json:"deviceTypeIdentifier"`
	}
	var list struct {
		DeviceTypes []deviceType           `json:"devicetypes,omitzero"`
		Runtimes    []simulatorRuntime     `json:"runtimes,omitzero"`
		Devices     map[string][]simulator `json:"devices,omitzero"`
	}
	if only == "" || only == "runtimes" {
		list.Runtimes = m.runtimes()
	}
	if only == "" || only == "devicetypes" {
		for _, runtime := range m.runtimes() {
			list.DeviceTypes = append(list.DeviceTypes, runtime.DeviceTypes...)
		}
	}
	if only == "" || only == "devices" {
		list.Devices = map[string][]simulator{}
		for _, d := range m.Devices(IOS) {
			runtime := d.Get(keyRuntime, runtimeID("18.0"))
			list.Devices[runtime] = append(list.Devices[runtime],
				simulator{d.ID(), d.Name(), d.Get(keyState, stateBooted), true, d.Get(keyDeviceType, typeOf("iPhone 16").Identifier)})
		}
	}
	return printJSON(list)
}

func createSimulator(m Mac, name, typeID, runtime string) error {
	runtimes := m.runtimes()
	i := slices.IndexFunc(runtimes, func(r simulatorRuntime) bool { return r.Identifier == runtime })
	if i < 0 {
		return fmt.Errorf("Invalid runtime: %s", runtime)
	}
	if !slices.ContainsFunc(runtimes[i].DeviceTypes, func(t deviceType) bool { return t.Identifier == typeID }) {
		return fmt.Errorf("Invalid device type: %s", typeID)
	}
	id := make([]byte, 16)
	_, _ = rand.Read(id) // it never fails
	udid := fmt.Sprintf("%X-%X-%X-%X-%X", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
	draft, err := os.MkdirTemp(m.Dir, "creating")
	must(err)
	d := Device{Dir: draft}
	for key, value := range map[string]string{keyName: name, keyRuntime: runtime, keyDeviceType: typeID, keyState: stateShutdown} {
		d.Set(key, value)
	}
	d.Install(iosSettings, "")
	must(os.MkdirAll(filepath.Join(m.Dir, string(IOS)), 0o755))
	must(os.Rename(draft, filepath.Join(m.Dir, string(IOS), udid)))
	fmt.Println(udid)
	return nil
}

func bootSimulator(d Device) {
	if !d.Booted() {
		d.Set(keyBooting, "")
		d.Set(keyState, stateBooted)
	}
}

// awaitSimulator is "simctl bootstatus". A simulator counts as Booted long before it is usable.
func awaitSimulator(m Mac, d Device) error {
	for d.Has(keyBooting) && m.bootsHeld(IOS) && d.Booted() {
		time.Sleep(slowPoll)
	}
	if !exists(d.Dir) || !d.Booted() {
		return stateError("boot", d)
	}
	d.Delete(keyBooting)
	fmt.Printf("Monitoring boot status for %s (%s).\nFinished\n", d.Name(), d.ID())
	return nil
}

func stateError(verb string, d Device) error {
	return fmt.Errorf("An error was encountered processing the command (domain=com.apple.CoreSimulator.SimError, code=405):\n"+
		"Unable to %s device in current state: %s", verb, d.Get(keyState, stateBooted))
}
