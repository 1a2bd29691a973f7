package leasing

// EndedOn returns a lease of the run that has ended on the device with this key,
// or nil. The device's own id may have gone with it, but its offer has not.
func (p *Pool) EndedOn(tenant, run, deviceKey string) *Lease {
	for _, lease := range p.leases {
		if lease.Run == run && lease.Tenant == tenant && !lease.Live() && lease.DeviceKey() == deviceKey {
			return lease
		}
	}
	return nil
}
