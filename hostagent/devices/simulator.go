package devices

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/device-relay/device-relay/protocol"
)

const iosRuntimePrefix = "com.apple.CoreSimulator.SimRuntime.iOS-"

var errNoRuntime = errors.New("no iOS simulator runtime is installed; run 'xcodebuild -downloadPlatform iOS'")

// simctlList is the output of "simctl list -j".
type simctlList struct {
	Runtimes []simulatorRuntime `json:"runtimes"`
	// Devices is keyed by runtime.
	Devices map[string][]struct {
		UDID  string `json:"udid"`
		Name  string `json:"name"`
		State string `json:"state"`
	} `json:"devices"`
}

type simulatorRuntime struct {
	Identifier  string          `json:"identifier"`
	Version     string          `json:"version"`
	IsAvailable bool            `json:"isAvailable"`
	DeviceTypes []simulatorType `json:"supportedDeviceTypes"`
}

type simulatorType struct {
	Identifier string `json:"identifier"`
	Name       string `json:"name"`
}

func (t tools) simctlList(ctx context.Context, what string) (list simctlList, err error) {
	output, err := t.simctl(ctx, "list", what, "-j")
	if err != nil {
		return list, err
	}
	if err := json.Unmarshal([]byte(output), &list); err != nil {
		return list, fmt.Errorf("read the output of simctl list: %w", err)
	}
	return list, nil
}

func (t tools) simulatorSorts(ctx context.Context) ([]sort, error) {
	if t.find("xcrun") == "" {
		return nil, errors.New("simulators need a Mac with Xcode")
	}
	list, err := t.simctlList(ctx, "runtimes")
	if err != nil {
		return nil, fmt.Errorf("%w; install Xcode, open it once, and select it with 'sudo xcode-select --switch /Applications/Xcode.app'", err)
	}
	sorts := sortsOfRuntimes(list.Runtimes)
	if len(sorts) == 0 {
		return nil, errNoRuntime
	}
	return sorts, nil
}

// sortsOfRuntimes pairs each iOS runtime with its device types: the newest runtime
// first, and in each the iPhones, the newest and plainest first.
func sortsOfRuntimes(runtimes []simulatorRuntime) []sort {
	slices.SortStableFunc(runtimes, func(a, b simulatorRuntime) int {
		return slices.Compare(numbersIn(b.Version), numbersIn(a.Version))
	})
	var sorts []sort
	seen := map[string]bool{}
	for _, runtime := range runtimes {
		if !runtime.IsAvailable || !strings.HasPrefix(runtime.Identifier, iosRuntimePrefix) {
			continue
		}
		slices.SortStableFunc(runtime.DeviceTypes, func(a, b simulatorType) int {
			return cmp.Or(cmp.Compare(generation(b.Name), generation(a.Name)), cmp.Compare(len(a.Name), len(b.Name)), cmp.Compare(a.Name, b.Name))
		})
		for _, model := range runtime.DeviceTypes {
			id := slug(model.Name + " ios " + runtime.Version)
			if seen[id] { // two builds of one runtime
				continue
			}
			seen[id] = true
			sorts = append(sorts, sort{
				hardware: model.Identifier, system: runtime.Identifier, phone: generation(model.Name) >= 0,
				offer: protocol.Device{
					ID: id, Name: model.Name, Model: model.Name, OSVersion: runtime.Version, OnDemand: true,
					Platform: protocol.PlatformIOS, Target: "mobile", Kind: protocol.KindSimulator,
				},
			})
		}
	}
	return sorts
}

var (
	iPhoneNumber = regexp.MustCompile(`^iPhone (\d+)`)
	digits       = regexp.MustCompile(`\d+`)
	notInSlug    = regexp.MustCompile(`[^\pL\d._]+`)
)

// generation is the number of an iPhone, 0 for one that has none, and -1 for anything else.
func generation(model string) int {
	if match := iPhoneNumber.FindStringSubmatch(model); match != nil {
		return numbersIn(match[1])[0]
	}
	if strings.HasPrefix(model, "iPhone") {
		return 0
	}
	return -1
}

func numbersIn(text string) []int {
	var numbers []int
	for _, word := range digits.FindAllString(text, -1) {
		number, _ := strconv.Atoi(word) // too many digits give the largest int
		numbers = append(numbers, number)
	}
	return numbers
}

func slug(text string) string {
	return strings.Trim(notInSlug.ReplaceAllString(strings.ToLower(text), "-"), "-")
}

func (m *Manager) createSimulator(ctx context.Context, s *slot, wanted sort) error {
	// simctl only asks a service to do this. Killed halfway, it could leave a
	// simulator that appears after the cleaning has looked for it.
	output, err := m.tools.simctl(context.WithoutCancel(ctx), "create", s.Name, wanted.hardware, wanted.system)
	if err != nil {
		return err
	}
	udid := udidPattern.FindString(output)
	if udid == "" {
		return fmt.Errorf("simctl create named no simulator: %q", m.tools.complaint(output))
	}
	if err := m.write(s, func(r *record) { r.DeviceID = udid }); err != nil {
		return err
	}
	return m.tools.bootSimulator(ctx, udid)
}

var udidPattern = regexp.MustCompile(`[0-9A-F]{8}(-[0-9A-F]{4}){3}-[0-9A-F]{12}`)

// bootSimulator boots a simulator unless it runs, and waits for its home screen while ctx lasts.
func (t tools) bootSimulator(ctx context.Context, udid string) error {
	_, err := t.run(ctx, invocation{tool: "xcrun", args: []string{"simctl", "bootstatus", udid, "-b"}, timeout: 24 * time.Hour})
	return err
}

// deleteSimulator deletes the simulator that has the recorded UDID or, after a
// crash before that was known, the recorded random name.
func (t tools) deleteSimulator(ctx context.Context, name, udid string) error {
	list, err := t.simctlList(ctx, "devices")
	if err != nil {
		return err
	}
	for _, simulators := range list.Devices {
		for _, simulator := range simulators {
			if simulator.UDID != udid && (udid != "" || simulator.Name != name) {
				continue
			}
			if simulator.State != "Shutdown" {
				// This fails if it has stopped meanwhile. What counts is the deletion.
				_, _ = t.simctl(ctx, "shutdown", simulator.UDID)
			}
			_, err := t.simctl(ctx, "delete", simulator.UDID)
			return err
		}
	}
	return nil
}
