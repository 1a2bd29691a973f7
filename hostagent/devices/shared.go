package devices

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
)

// factsTimeout keeps one frozen phone from holding up the listing of the others.
const factsTimeout = 15 * time.Second

// sharedDevice is a device of the host's owner, as agent-device lists it.
type sharedDevice struct {
	protocol.Device
	// avd is the name of an emulator's AVD. It is also its ID while it is stopped.
	avd string
}

func (d *sharedDevice) namedBy(word string) bool {
	return strings.EqualFold(word, d.ID) || (d.avd != "" && word == d.avd)
}

// scanShared lists the owner's devices. It reports whether the listing is final,
// which it is not while a device is booting.
func (m *Manager) scanShared(ctx context.Context) (settled bool) {
	listed, err := m.config.List(ctx)
	if err != nil {
		m.setShared(nil, "agent-device could not list the devices: "+err.Error()+". Run 'device-relay hostagent doctor' on the host.")
		return false
	}
	var all []sharedDevice
	for _, device := range listed {
		mobile := device.Platform == protocol.PlatformIOS || device.Platform == protocol.PlatformAndroid
		// Another host agent on this machine may have created devices.
		if mobile && device.Target != "desktop" && !createdName.MatchString(device.Name) {
			all = append(all, sharedDevice{Device: device})
		}
	}
	var reads sync.WaitGroup
	for i := range all {
		if all[i].Platform == protocol.PlatformAndroid {
			reads.Go(func() { m.tools.readAndroidFacts(ctx, &all[i]) })
		}
	}
	reads.Wait()
	chosen, problem := choose(all, m.config.Share)
	m.setShared(chosen, problem)
	return !slices.ContainsFunc(all, func(d sharedDevice) bool {
		return d.Platform == protocol.PlatformAndroid && d.ID != d.avd && (!d.Booted || d.Problem != "")
	})
}

// choose returns the devices that share names. A word that names none is offered
// as a device with a Problem, so that admins see it; with no device at all it is
// the host's problem.
func choose(all []sharedDevice, share []string) (chosen []sharedDevice, problem string) {
	var ids []string
	for _, device := range all {
		ids = append(ids, device.ID)
		if slices.Contains(share, "all") || slices.ContainsFunc(share, device.namedBy) {
			chosen = append(chosen, device)
		}
	}
	missing := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(share))), func(word string) bool {
		return word == "all" || slices.ContainsFunc(all, func(d sharedDevice) bool { return d.namedBy(word) })
	})
	const advice = "Plug it in, or give an id that 'agent-device devices --json' shows on the host."
	switch {
	case len(chosen) > 0:
		for _, word := range missing {
			chosen = append(chosen, sharedDevice{Device: protocol.Device{
				ID: word, Name: word, Kind: protocol.KindPhysical,
				Problem: "--share names it, but the host has no such iOS or Android device. " + advice,
			}})
		}
		return chosen, ""
	case len(missing) > 0:
		return nil, fmt.Sprintf("--share names %s, but the host has no such iOS or Android device (it has %s). %s",
			strings.Join(missing, ", "), cmp.Or(strings.Join(ids, ", "), "none"), advice)
	}
	return nil, "--share all finds no iOS or Android device. Plug one in, or leave --share out to have simulators and emulators created."
}

func (m *Manager) setShared(devices []sharedDevice, problem string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if problem == m.scanProblem && slices.Equal(devices, m.shared) {
		return
	}
	for _, device := range devices {
		if device.Problem != "" && !slices.Contains(m.shared, device) {
			m.config.Logger.Warn("a shared device is not offered", "device", device.ID, "reason", device.Problem)
		}
	}
	m.shared, m.scanProblem = devices, problem
	for _, s := range m.slots {
		s.backoff = backoff{} // the device that could not be cleaned may be back
	}
	m.announce()
}

// readAndroidFacts adds what agent-device's listing lacks.
func (t tools) readAndroidFacts(ctx context.Context, d *sharedDevice) {
	ctx, cancel := context.WithTimeout(ctx, factsTimeout)
	defer cancel()
	emulator := d.Kind == protocol.KindEmulator
	if emulator && !isEmulatorSerial(d.ID) {
		d.avd = d.ID
		d.APILevel, d.ImageTag = avdImage(t.avdFolder(d.avd))
		return
	}
	var err error
	if emulator {
		if d.avd, err = t.avdName(ctx, d.ID); err != nil {
			d.Problem = err.Error()
			return
		}
		if t.find("emulator") != "" { // else it runs elsewhere, and its folder is not here
			folder, _ := t.console(ctx, d.ID, "path") // old emulators don't say
			_, d.ImageTag = avdImage(folder)
		}
	}
	level, err := t.adb(ctx, d.ID, "shell", "getprop", "ro.build.version.sdk")
	if err != nil {
		d.Problem = err.Error()
	}
	d.APILevel, _ = strconv.Atoi(firstLine(level))
}

// sharedOffers has one offer for each of m.shared, in order. It needs m.mu held.
func (m *Manager) sharedOffers() []protocol.Device {
	offers := make([]protocol.Device, len(m.shared))
	named := map[string]bool{}
	for i, device := range m.shared {
		offer := device.Device
		// A read-only AVD can run several times, and only one of them gets its name.
		if device.avd != "" && !named[device.avd] && (m.bootedAVDs[device.avd] || slices.Contains(m.config.Share, device.avd)) {
			offer.ID, named[device.avd] = device.avd, true
		}
		for _, s := range m.slots {
			same := s.AVD == device.avd && (s.AVD != "" || s.Offer.ID == offer.ID)
			if same && !s.created() {
				offer.Problem = cmp.Or(s.problem(), offer.Problem)
			}
		}
		offers[i] = offer
	}
	return offers
}

func (m *Manager) claimShared(handle, offerID string) (*slot, sharedDevice, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	offers := m.sharedOffers()
	i := slices.IndexFunc(offers, func(offer protocol.Device) bool { return offer.ID == offerID })
	if i < 0 {
		return nil, sharedDevice{}, fmt.Errorf("the device %s is no longer on the host", offerID)
	}
	device := m.shared[i]
	if offers[i].Problem != "" {
		return nil, device, fmt.Errorf("the device %s is out of the pool: %s", offerID, offers[i].Problem)
	}
	// An AVD that stops or starts in a lease is listed under another id meanwhile.
	stopped := device.ID == device.avd
	if m.find(func(s *slot) bool {
		return s.problem() == "" && (s.Offer.ID == offerID || s.DeviceID == device.ID || (stopped && s.AVD == device.avd))
	}) != nil {
		return nil, device, fmt.Errorf("the device %s is still in another lease", offerID)
	}
	if stopped {
		m.bootedAVDs[device.avd] = true
	}
	s := &slot{record: record{Name: newName(), Offer: offers[i], Handle: handle, AVD: device.avd, DeviceID: device.ID}}
	m.slots = append(m.slots, s)
	return s, device, nil
}

func (m *Manager) acquireShared(ctx context.Context, handle, offerID string) (Leased, error) {
	s, device, err := m.claimShared(handle, offerID)
	if err != nil {
		return Leased{}, err
	}
	r := m.read(s)
	if r.DeviceID, err = m.bringUp(ctx, r); err != nil {
		signal(m.relist)
		return Leased{}, err
	}
	if !device.Booted {
		signal(m.relist)
	}
	apps, err := m.tools.apps(ctx, r.leased().Device, everyApp)
	if err == nil && len(apps) == 0 {
		// Every device has system apps. The cleaning would remove all the owner's.
		err = errUnreadableApps
	}
	if err != nil {
		signal(m.relist) // it may have been unplugged
		return Leased{}, err
	}
	err = m.write(s, func(saved *record) { saved.DeviceID, saved.Apps, saved.Handed = r.DeviceID, apps, true })
	return r.leased(), err
}

// bringUp boots a shared device if it is stopped, and returns its serial or UDID.
// It stays running afterwards: only its owner shuts it down.
func (m *Manager) bringUp(ctx context.Context, r record) (string, error) {
	switch {
	case r.Offer.Kind == protocol.KindSimulator:
		return r.DeviceID, m.tools.bootSimulator(ctx, r.DeviceID)
	case r.AVD != "":
		return m.bringUpAVD(ctx, r.AVD, r.DeviceID)
	}
	return r.DeviceID, nil
}

// restore takes off a shared device what a lease put on it, and returns its serial or UDID.
func (m *Manager) restore(ctx context.Context, r record) (string, error) {
	booting, cancel := m.bootContext(ctx)
	defer cancel()
	var err error
	if r.DeviceID, err = m.bringUp(booting, r); err != nil {
		return "", err
	}
	for _, port := range r.Ports {
		_, err := m.tools.adb(ctx, r.DeviceID, "reverse", "--remove", tcp(port))
		if err != nil && !strings.Contains(err.Error(), "listener '"+tcp(port)+"' not found") {
			return "", err
		}
	}
	return r.DeviceID, m.tools.removeAddedApps(ctx, r.leased().Device, r.Apps)
}
