package devices

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/device-relay/device-relay/protocol"
)

// resetTimeout bounds the owner's reset command, which may reboot a phone.
const resetTimeout = 10 * time.Minute

// slot is a device from the moment that it is claimed or created until it is clean or gone.
type slot struct {
	record
	// inherited marks the slots of an earlier run.
	inherited bool
	// boot is set for a device that this run creates.
	boot *boot
	// failure is why the last cleaning failed.
	failure  string
	backoff  backoff
	retrying bool

	// writing orders the slot's writes to disk, and cleaning its cleanings.
	// Either is taken before Manager.mu.
	writing, cleaning sync.Mutex
}

// problem says why the slot keeps its offer out of the pool, if it does.
func (s *slot) problem() string {
	switch {
	case s.failure != "":
		return "cleaning failed, and will be tried again: " + s.failure
	case s.inherited && !s.created():
		return "it is being cleaned after a restart of the host agent"
	}
	return ""
}

func (m *Manager) slotOf(handle string) *slot {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.find(func(s *slot) bool { return handle != "" && s.Handle == handle })
}

// find needs m.mu held.
func (m *Manager) find(match func(*slot) bool) *slot {
	if i := slices.IndexFunc(m.slots, match); i >= 0 {
		return m.slots[i]
	}
	return nil
}

func (m *Manager) read(s *slot) record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return s.record
}

// write changes a slot's record, if change is not nil, and returns once it is on disk.
func (m *Manager) write(s *slot, change func(*record)) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	m.mu.Lock()
	if change != nil {
		change(&s.record)
	}
	r, live := s.record, slices.Contains(m.slots, s)
	m.mu.Unlock()
	if !live {
		return nil
	}
	if err := m.journal.save(r); err != nil {
		return fmt.Errorf("record the device in the host's state directory: %s", m.tools.private.Replace(err.Error()))
	}
	return nil
}

// clean undoes all that the slot records, and frees the slot if that worked.
func (m *Manager) clean(ctx context.Context, s *slot) error {
	s.cleaning.Lock()
	defer s.cleaning.Unlock()
	defer m.announce()
	m.mu.Lock()
	live := slices.Contains(m.slots, s)
	m.mu.Unlock()
	if !live {
		return nil
	}
	err := m.undo(ctx, s)
	if err == nil {
		err = m.forget(s)
	}
	if err == nil {
		return nil
	}
	m.config.Logger.Warn("cleaning a device failed; it stays out of the pool and is tried again",
		"device", m.read(s).Offer.ID, "error", err)
	// If this write fails, the record from before the lease still has the next run clean the device.
	_ = m.write(s, func(r *record) {
		r.Released, s.failure, s.retrying = true, err.Error(), false
		s.backoff.fail(m.config.RetryDelay)
	})
	return err
}

func (m *Manager) forget(s *slot) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if err := m.journal.remove(s.Name); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.slots = slices.DeleteFunc(m.slots, func(other *slot) bool { return other == s })
	return nil
}

func (m *Manager) undo(ctx context.Context, s *slot) error {
	if s.boot != nil {
		s.boot.cancel()
		<-s.boot.done
	}
	r := m.read(s)
	var err error
	switch {
	case r.created():
		err = m.discard(ctx, r, s.boot)
	case r.Handed:
		r.DeviceID, err = m.restore(ctx, r)
	}
	if err != nil || !r.Handed || m.config.ResetCommand == "" {
		return err
	}
	env := []string{
		"DEVICE_ID=" + r.DeviceID, "DEVICE_NAME=" + r.Offer.Name,
		"DEVICE_PLATFORM=" + r.Offer.Platform, "DEVICE_KIND=" + r.Offer.Kind,
	}
	if r.Offer.Platform == protocol.PlatformAndroid {
		env = append(env, "ANDROID_SERIAL="+r.DeviceID)
	}
	_, err = m.tools.run(ctx, invocation{
		tool: "/bin/sh", args: []string{"-c", m.config.ResetCommand}, env: env,
		label: "the reset command", timeout: resetTimeout,
	})
	return err
}
