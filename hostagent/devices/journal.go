package devices

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
)

// record is what a later run must know to clean a device.
type record struct {
	// Name is random. It names the record's file, and a created simulator or AVD.
	Name  string          `json:"name"`
	Offer protocol.Device `json:"offer"`
	// Handle is the lease's. A warm device has none.
	Handle string `json:"handle,omitzero"`
	// DeviceID is the serial or UDID, once it is known.
	DeviceID string `json:"deviceId,omitzero"`
	// AVD identifies a shared emulator, whose serial may pass to another.
	AVD string `json:"avd,omitzero"`
	// Handed is set before a lease gets the device. Only then does Apps count.
	Handed bool `json:"handed,omitzero"`
	// Apps were on a shared device before the lease.
	Apps []string `json:"apps,omitzero"`
	// Ports are reversed with adb.
	Ports []int `json:"ports,omitzero"`
	// Released means that no lease holds the device, and only its cleaning remains.
	Released bool `json:"released,omitzero"`
}

func (r *record) created() bool { return r.Offer.OnDemand }

// leased describes the device under its real id.
func (r *record) leased() Leased {
	device := r.Offer
	device.ID, device.Booted, device.OnDemand = r.DeviceID, true, false
	return Leased{Device: device}
}

// createdName matches the names that newName makes, in any host agent.
var createdName = regexp.MustCompile(`^device-relay-[a-z2-7]{16}$`)

func newName() string { return "device-relay-" + strings.ToLower(rand.Text()[:16]) }

// journal is a folder with one file for each record.
type journal string

func (j journal) file(name string) string { return filepath.Join(string(j), name+".json") }

// avdHome is the folder that holds one created AVD and nothing else.
func (j journal) avdHome(name string) string { return filepath.Join(string(j), "avd", name) }

func (j journal) save(r record) error {
	temporary := j.file(r.Name) + ".new"
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(json.MarshalWrite(file, r), file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(temporary, j.file(r.Name)); err != nil {
		return err
	}
	dir, err := os.Open(string(j))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func (j journal) remove(name string) error {
	if err := os.Remove(j.file(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// load passes over a damaged record, since acting on a guess could cost the owner data.
func (j journal) load(logger *slog.Logger) ([]record, error) {
	entries, err := os.ReadDir(string(j))
	if err != nil {
		return nil, fmt.Errorf("read the device records: %w", err)
	}
	var records []record
	for _, entry := range entries {
		name, ok := strings.CutSuffix(entry.Name(), ".json")
		if !ok || !createdName.MatchString(name) {
			continue
		}
		text, err := os.ReadFile(j.file(name))
		if err != nil {
			return nil, fmt.Errorf("read a device record: %w", err)
		}
		var r record
		if err := json.Unmarshal(text, &r); err != nil || r.Name != name {
			logger.Warn("a device record is damaged, so its device is left as it is; check the device and delete the file", "file", j.file(name))
			continue
		}
		records = append(records, r)
	}
	return records, nil
}
