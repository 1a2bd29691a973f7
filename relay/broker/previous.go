package broker

import "github.com/device-relay/device-relay/leasing"

// EndedOn returns a lease of the run that has ended on the device with this key, or nil.
func (b *Broker) EndedOn(tenant, run, deviceKey string) *leasing.Lease {
	return read(b, func(view *leasing.Pool) *leasing.Lease { return view.EndedOn(tenant, run, deviceKey) })
}
