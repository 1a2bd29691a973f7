package devices

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/device-relay/device-relay/protocol"
)

// sort is a kind of device that the host can create.
type sort struct {
	offer protocol.Device
	// hardware and system are a device type and a runtime, or a device profile and a system image.
	hardware, system string
	// phone marks what may be kept warm: a request that names no model takes a
	// running device first, and should not get a tablet or a TV.
	phone bool
}

// boot is the making of one created device. Its fields are set before done is closed.
type boot struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error
	// emulator is the process of an Android device.
	emulator *emulator
}

func (b *boot) succeeded() bool {
	select {
	case <-b.done:
		return b.err == nil
	default:
		return false
	}
}

// warm reports whether the slot is a fresh device, booted or booting, that waits for a lease.
func (s *slot) warm() bool { return s.boot != nil && s.Handle == "" && !s.Released }

func offersOf(sorts []sort) []protocol.Device {
	offers := make([]protocol.Device, len(sorts))
	for i := range sorts {
		offers[i] = sorts[i].offer
	}
	return offers
}

// scanSorts finds what can be created. It reports false if a platform that was
// there has gone or none is, since simctl fails for a moment while Xcode is updated.
func (m *Manager) scanSorts(ctx context.Context) (settled bool) {
	simulators, iosErr := m.tools.simulatorSorts(ctx)
	emulators, androidErr := m.tools.emulatorSorts()
	sorts := slices.Concat(simulators, emulators)
	sorts = sorts[:min(len(sorts), protocol.MaxHostDevices)]
	var problem string
	if len(sorts) == 0 {
		problem = fmt.Sprintf("it can create no device. iOS: %v. Android: %v. To offer existing devices instead, pass --share.",
			iosErr, androidErr)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	settled = len(sorts) >= max(1, len(m.sorts))
	if problem != m.scanProblem || !slices.Equal(sorts, m.sorts) {
		m.sorts, m.scanProblem = sorts, problem
		m.demandDefaults(time.Now())
		m.announce()
	}
	return settled
}

// createdOffers needs m.mu held.
func (m *Manager) createdOffers() (offers []protocol.Device, capacity int, problem string) {
	offers, capacity, problem = offersOf(m.sorts), m.config.Capacity, m.scanProblem
	for _, s := range m.slots {
		i := slices.IndexFunc(offers, func(offer protocol.Device) bool { return offer.ID == s.Offer.ID })
		if i >= 0 {
			offers[i].Booted = offers[i].Booted || (s.warm() && s.boot.succeeded())
			offers[i].Problem = cmp.Or(offers[i].Problem, s.problem())
		}
		// A device that could not be discarded may still be running.
		if s.created() && s.failure != "" {
			if capacity--; capacity == 0 {
				problem = "all of its capacity is taken by devices whose " + s.problem()
			}
		}
	}
	return offers, max(1, capacity), problem
}

// claimCreated gives a lease the warm device of its sort, or else begins a new one.
func (m *Manager) claimCreated(handle, offerID string) (s *slot, wasWarm bool, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer m.announce()
	i := slices.IndexFunc(m.sorts, func(s sort) bool { return s.offer.ID == offerID })
	if i < 0 {
		return nil, false, fmt.Errorf("the host can no longer create %s", offerID)
	}
	if m.room() <= 0 {
		return nil, false, fmt.Errorf("the host already runs its %d simulators and emulators", m.config.Capacity)
	}
	s = m.warmSlot(offerID)
	m.noteDemand(m.sorts[i], s != nil && s.boot.succeeded(), time.Now())
	if wasWarm = s != nil; wasWarm {
		s.Handle = handle
		return s, true, nil
	}
	return m.create(m.sorts[i], handle), false, nil
}

func (m *Manager) acquireCreated(ctx context.Context, handle, offerID string) (Leased, error) {
	s, wasWarm, err := m.claimCreated(handle, offerID)
	if err != nil {
		return Leased{}, err
	}
	select {
	case <-s.boot.done:
	case <-ctx.Done():
		return Leased{}, context.Cause(ctx)
	}
	r := m.read(s)
	if err = s.boot.err; err == nil && wasWarm {
		// It may have stopped while it waited: quitting the Simulator app shuts every simulator down.
		if err = m.checkWarm(ctx, r, s.boot); err != nil && ctx.Err() == nil {
			m.config.Logger.Warn("the warm device is gone, so another is created", "device", offerID, "error", err)
			if err := m.clean(ctx, s); err != nil {
				return Leased{}, err
			}
			return m.acquireCreated(ctx, handle, offerID)
		}
	}
	if err != nil {
		return Leased{}, err
	}
	leased := r.leased()
	leased.CreatedName = r.Name
	if s.boot.emulator != nil {
		leased.Env = m.avdEnv(r.Name)
	}
	return leased, m.write(s, func(r *record) { r.Handed = true })
}

func (m *Manager) checkWarm(ctx context.Context, r record, b *boot) error {
	ctx, cancel := context.WithTimeout(ctx, toolTimeout)
	defer cancel()
	if b.emulator != nil {
		return m.tools.awaitAndroid(ctx, r.DeviceID, r.Name, b.emulator)
	}
	return m.tools.bootSimulator(ctx, r.DeviceID)
}

// create begins a device in the background, for a lease or to be kept warm. It needs m.mu held.
func (m *Manager) create(wanted sort, handle string) *slot {
	ctx, cancel := m.bootContext(context.Background())
	b := &boot{cancel: cancel, done: make(chan struct{})}
	s := &slot{record: record{Name: newName(), Offer: wanted.offer, Handle: handle}, boot: b}
	m.slots = append(m.slots, s)
	go func() { // the slot's cleaning waits for it
		defer cancel()
		began := time.Now()
		err := m.write(s, nil)
		switch {
		case err != nil:
		case wanted.offer.Platform == protocol.PlatformIOS:
			err = m.createSimulator(ctx, s, wanted)
		default:
			err = m.createEmulator(ctx, s, wanted)
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		switch b.err = err; {
		case err == nil:
			m.warmBackoff = backoff{}
			m.config.Logger.Info("created a device", "device", wanted.offer.ID, "id", s.DeviceID, "took", time.Since(began).Round(time.Millisecond))
		case s.warm():
			s.Released = true
			m.warmBackoff.fail(m.config.RetryDelay)
			m.config.Logger.Warn("a warm device failed to boot", "device", wanted.offer.ID, "error", err)
		}
		close(b.done)
		m.announce()
	}()
	return s
}

// discard stops and deletes a created device. b is nil if an earlier run created it.
func (m *Manager) discard(ctx context.Context, r record, b *boot) error {
	if r.Offer.Platform == protocol.PlatformIOS {
		return m.tools.deleteSimulator(ctx, r.Name, r.DeviceID)
	}
	if b != nil && b.emulator != nil {
		b.emulator.stop()
	}
	if err := os.RemoveAll(m.journal.avdHome(r.Name)); err != nil {
		return errors.New(m.tools.complaint(err.Error()))
	}
	return nil
}
