package broker

import (
	"log/slog"
	"slices"

	"github.com/device-relay/device-relay/leasing"
)

// publish copies a committed transaction to the view, and wakes all whom it concerns.
func (b *Broker) publish(out *outcome) {
	b.mu.Lock()
	b.health.Store(&out.health)
	b.replicas = out.replicas
	b.view.Load(out.theirs)
	b.view.Load(out.ours)
	for _, lease := range slices.Concat(out.theirs.Leases, out.ours.Leases) {
		b.leaseChanged(b.view.LeaseByHandle(lease.Handle))
	}
	for _, host := range slices.Concat(out.theirs.Hosts, out.ours.Hosts) {
		b.links[host.ID].wake()
	}
	if out.forgot {
		b.view.Forget(out.health.storeTime)
	}
	if out.revision != b.writer.revision {
		close(b.changed)
		b.changed = make(chan struct{})
	}
	b.mu.Unlock()

	b.writer.revision = out.revision
	for _, event := range out.events {
		b.announce(event)
	}
}

// leaseChanged needs b.mu.
func (b *Broker) leaseChanged(lease *leasing.Lease) {
	known := b.activities[lease.Handle]
	switch {
	case lease.State == leasing.Active && known != nil:
		return // a renewal, which concerns nobody else
	case lease.State == leasing.Active:
		b.activities[lease.Handle] = &activity{}
	case known != nil:
		known.end(&leasing.EndedError{Lease: lease})
		delete(b.activities, lease.Handle)
	}
	b.awaited[lease.ID].wake()
	b.links[lease.HostID].wake()
}

func (b *Broker) announce(event leasing.Event) {
	b.config.OnEvent(event)
	var attributes []any
	for _, field := range [...][2]string{
		{"lease", event.Lease}, {"tenant", event.Tenant}, {"run", event.Run}, {"host", event.Host},
		{"device", event.Device}, {"reason", event.Reason}, {"detail", event.Detail}, {"by", event.Actor},
	} {
		if field[1] != "" {
			attributes = append(attributes, slog.String(field[0], field[1]))
		}
	}
	b.config.Logger.Info(string(event.Kind), attributes...)
}
