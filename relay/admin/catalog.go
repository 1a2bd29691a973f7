package admin

import (
	"strconv"
	"strings"
	"sync"
	"unique"

	"github.com/device-relay/device-relay/leasing"
)

// offers sorts out what one host offers.
type offers struct {
	// single are the devices that exist already, and the sorts that have a problem.
	single []*leasing.Device
	// sorts are those that the host can create now.
	sorts []*leasing.Device
	// sortsKey is the same for hosts with the same sorts, as most of a fleet's are.
	sortsKey unique.Handle[string]
}

// catalog remembers each host's offers, so that a listing need not read the
// hundred sorts of device of thousands of hosts. A host's record never changes,
// so an entry is good for as long as its record is current.
type catalog struct {
	mu    sync.Mutex
	known map[*leasing.Host]*offers
}

// of returns the offers of each host, and forgets all other records.
func (c *catalog) of(hosts []*leasing.Host) map[*leasing.Host]*offers {
	c.mu.Lock()
	defer c.mu.Unlock()
	current := make(map[*leasing.Host]*offers, len(hosts))
	for _, host := range hosts {
		if current[host] = c.known[host]; current[host] == nil {
			current[host] = offersOf(host)
		}
	}
	c.known = current
	return current
}

func offersOf(host *leasing.Host) *offers {
	var o offers
	var key strings.Builder
	for i := range host.Devices {
		if device := &host.Devices[i]; device.OnDemand && host.DeviceProblem(device) == "" {
			o.sorts = append(o.sorts, device)
			key.WriteString(sortOf(device))
		} else {
			o.single = append(o.single, device)
		}
	}
	o.sortsKey = unique.Make(key.String())
	return &o
}

// sortOf is equal for on-demand devices that a listing shows as one.
func sortOf(d *leasing.Device) string {
	return d.ID + "\x00" + d.Name + "\x00" + d.OSVersion + "\x00" + strconv.Itoa(d.APILevel) + "\x00"
}
