package standin

import (
	"encoding/json"
	"errors"
	"os"
)

// IPhone is the platform of physical Apple devices, which only devicectl sees.
// They can be listed and cleaned. Driving one takes Xcode.
const IPhone Platform = "iphone"

func devicectl(m Mac, args words) error {
	type app struct {
		BundleIdentifier string `json:"bundleIdentifier"`
	}
	type device struct {
		Identifier string `json:"identifier"`
	}
	var output struct {
		Result struct {
			Devices []device `json:"devices,omitzero"`
			Apps    []app    `json:"apps,omitzero"`
		} `json:"result"`
	}
	switch d, found := m.Find(IPhone, args.after("--device")); {
	case args.begin("list"):
		output.Result.Devices = []device{}
		for _, d := range m.Devices(IPhone) {
			output.Result.Devices = append(output.Result.Devices, device{d.ID()})
		}
	case !found:
		return errors.New("ERROR: The specified device was not found")
	case args.begin("device info apps"):
		for _, id := range d.Apps() {
			output.Result.Apps = append(output.Result.Apps, app{id})
		}
	case args.begin("device uninstall app"):
		d.uninstall(args.after(d.ID()))
	default:
		return errUnhandled
	}
	text, err := json.Marshal(output)
	must(err)
	return os.WriteFile(args.after("--json-output"), text, 0o644)
}
