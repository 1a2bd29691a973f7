package leasing_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

// simulation drives a pool at random, on two replicas that take turns and see
// each other's changes only as stored records. Its checks use none of the pool's indexes.
type simulation struct {
	*world
	random *rand.Rand
	// idle is the other replica, and missed what it has yet to load.
	idle    *leasing.Pool
	missed  map[string]leasing.Records
	hosts   []string
	tenants map[string]leasing.Tenant
}

func TestRandomHistories(t *testing.T) {
	for seed := range uint64(25) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			s := newSimulation(t, seed)
			for range 400 {
				s.act()
				s.commit()
			}
			s.heal()
			s.checkNobodyStarves()
			s.checkNoCapacityLost()
		})
	}
}

func newSimulation(t *testing.T, seed uint64) *simulation {
	random := rand.New(rand.NewPCG(seed, 0))
	s := &simulation{
		world:  newWorld(t, func(l *leasing.Limits) { l.MaxVirtual = random.IntN(2) * 4 }),
		random: random, missed: map[string]leasing.Records{},
		tenants: map[string]leasing.Tenant{"a": {Weight: 3}, "b": {MaxLeases: 2}, "c": {}},
	}
	s.idle = s.newPool()
	for name, settings := range s.tenants {
		s.setTenant(name, settings)
	}
	for i := range 4 {
		s.hosts = append(s.hosts, s.addHost(fmt.Sprint("host", i), leasing.Inventory{
			Capacity: 2 + i%2, MixedTenants: i == 0,
			Devices: []leasing.Device{emulator("e1"), simulators("iPhone 16", "18.2"), emulator(fmt.Sprint("only", i)), phone("P")}[:1+(i+3)%4],
		}))
	}
	s.commit()
	return s
}

func (s *simulation) newPool() *leasing.Pool {
	return leasing.NewPool(s.limits, rand.NewChaCha8([32]byte([]byte(fmt.Sprintf("%032x", s.random.Uint64())))))
}

func pick[T any](s *simulation, from ...T) T { return from[s.random.IntN(len(from))] }

func (s *simulation) selector() leasing.Selector {
	return pick(s, leasing.Selector{}, android(), ios(), ios(), leasing.Selector{ID: "e1"}, leasing.Selector{ID: "only3"}, leasing.Selector{Physical: true})
}

func (s *simulation) act() {
	host := s.host(pick(s, s.hosts...))
	switch roll := s.random.IntN(100); {
	case roll < 22:
		_, err := s.request(pick(s, "a", "b", "c"), s.selector())
		s.check(err)
	case roll < 80:
		if leases := s.Leases(); len(leases) > 0 {
			s.actOn(pick(s, leases...))
		}
	case roll < 88:
		s.sweepAfter(time.Duration(s.random.IntN(40)) * time.Second)
	case roll < 90:
		s.check(s.Drain(s.now, host.ID, !host.Drained, "test"))
	case roll < 92:
		s.disconnect(host.ID)
	case roll < 98:
		s.connect(host.ID, nil)
	default: // a crash
		records := s.stored(s.Records())
		s.Pool = s.newPool()
		s.Load(records)
	}
}

func (s *simulation) actOn(lease *leasing.Lease) {
	switch roll := s.random.IntN(10); {
	case lease.State == leasing.Cleaning:
		s.report(lease, leasing.PhaseDone, "")
	case roll < 2 || (lease.State == leasing.Active && roll < 6):
		_, err := s.End(s.now, lease.Handle, leasing.CauseReleased, "test")
		s.check(err)
	case lease.State != leasing.Waiting && roll == 6:
		s.report(lease, leasing.PhaseCleaning, "it broke")
	case lease.State == leasing.Reserving:
		s.report(lease, leasing.PhaseReady, "")
	case lease.State == leasing.Active && roll == 7 && !lease.Used:
		_, err := s.Isolate(s.now, lease.ID, replica)
		s.check(err)
	case lease.State == leasing.Active && !lease.Used:
		_, err := s.Bind(s.now, lease.ID, s.selector(), replica)
		if !isA[*leasing.NoMatchError](err) {
			s.check(err)
		}
	}
}

func (s *simulation) stored(records leasing.Records) (copied leasing.Records) {
	text, err := json.Marshal(records)
	s.check(err)
	s.check(json.Unmarshal(text, &copied))
	return copied
}

// commit schedules, checks the result, and now and then hands over to the other replica.
func (s *simulation) commit() {
	s.Schedule(s.now)
	changes, _ := s.TakeChanges()
	for _, host := range changes.Hosts {
		s.missed[host.ID] = leasing.Records{Hosts: []*leasing.Host{host}}
	}
	for _, tenant := range changes.Tenants {
		s.missed[tenant.Name] = leasing.Records{Tenants: []*leasing.Tenant{tenant}}
	}
	for _, lease := range changes.Leases {
		s.missed[lease.Handle] = leasing.Records{Leases: []*leasing.Lease{lease}}
		if lease.State == leasing.Reserving && lease.ReservedAt.Equal(s.now) {
			if state, _ := s.host(lease.HostID).Status(); state != leasing.HostReady {
				s.t.Fatalf("a grant on a host that is %s", state)
			}
		}
	}
	if broken := s.brokenRule(s.Leases()); broken != "" {
		s.t.Fatal(broken)
	}
	s.checkNoWaiterCouldBeServed()

	if s.random.IntN(8) == 0 {
		var missed leasing.Records
		for _, r := range s.missed {
			missed.Hosts, missed.Tenants, missed.Leases = append(missed.Hosts, r.Hosts...), append(missed.Tenants, r.Tenants...), append(missed.Leases, r.Leases...)
		}
		clear(s.missed)
		s.Pool, s.idle = s.idle, s.Pool
		s.Load(s.stored(missed))
	}
}

// brokenRule returns the first promise that a set of leases breaks.
func (s *simulation) brokenRule(leases []*leasing.Lease) string {
	leases = slices.DeleteFunc(slices.Clone(leases), func(l *leasing.Lease) bool { return !l.OnHost() })
	held, onHost, virtual := map[string]int{}, map[string]int{}, 0
	for i, l := range leases {
		if l.Offer.Virtual() {
			onHost[l.HostID]++
		}
		if l.Live() {
			held[l.Tenant]++
		}
		if l.Live() && l.Offer.Virtual() {
			virtual++
		}
		host, quota := s.host(l.HostID), s.tenants[l.Tenant].MaxLeases
		switch {
		case onHost[l.HostID] > host.Capacity:
			return "a host is over its capacity"
		case quota > 0 && held[l.Tenant] > quota:
			return "a tenant is over its quota"
		case s.limits.MaxVirtual > 0 && virtual > s.limits.MaxVirtual:
			return "the pool is over its cap"
		}
		for _, other := range leases[:i] {
			alone := l.Exclusive || other.Exclusive || l.Offer.Kind == leasing.KindSimulator || other.Offer.Kind == leasing.KindSimulator
			switch {
			case other.HostID != l.HostID:
			case other.Offer.ID == l.Offer.ID && !l.Offer.OnDemand:
				return "a device is granted twice"
			case other.Tenant != l.Tenant && alone && !host.MixedTenants:
				return "two tenants share a host that serves one"
			}
		}
	}
	return ""
}

func (s *simulation) checkNoWaiterCouldBeServed() {
	leases := s.Leases()
	onHosts := slices.DeleteFunc(slices.Clone(leases), func(l *leasing.Lease) bool { return !l.OnHost() })
	for _, host := range s.Hosts() {
		if state, _ := host.Status(); state != leasing.HostReady {
			continue
		}
		claim := slices.IndexFunc(leases, func(l *leasing.Lease) bool { return l.ClaimedHost == host.ID })
		for _, waiter := range leases {
			if waiter.State != leasing.Waiting || (claim >= 0 && leases[claim].Tenant != waiter.Tenant) {
				continue
			}
			matcher, _ := waiter.Selector.Matcher()
			for _, d := range host.Devices {
				granted := *waiter
				granted.State, granted.HostID, granted.Offer = leasing.Reserving, host.ID, d
				if matcher.Matches(&d) && host.DeviceProblem(&d) == "" && s.brokenRule(append(onHosts, &granted)) == "" {
					s.t.Fatalf("%s waits for %s while %s/%s is free", waiter.Tenant, waiter.Selector, host.Name, d.ID)
				}
			}
		}
	}
}

func (s *simulation) heal() {
	for _, id := range s.hosts {
		s.connect(id, nil)
		s.check(s.Drain(s.now, id, false, "test"))
	}
	s.settle()
}

// checkNobodyStarves serves those who wait now, while new requests come as fast as leases end.
func (s *simulation) checkNobodyStarves() {
	for range 12 {
		s.ask(pick(s, "a", "b", "c"), s.selector())
	}
	waiters := s.Leases()
	for round := 0; slices.ContainsFunc(waiters, func(l *leasing.Lease) bool { return s.where(l.ID) == "waiting" }); round++ {
		if round > 600 {
			s.t.Fatal("a waiter starves")
		}
		s.now = s.now.Add(5 * time.Second)
		s.ask("a", s.selector())
		if len(s.LeasesOf("a")) > 20 {
			s.release(s.LeasesOf("a")[20].ID)
		}
		active := slices.DeleteFunc(s.Leases(), func(l *leasing.Lease) bool { return l.State != leasing.Active })
		if len(active) > 0 {
			s.release(slices.MinFunc(active, func(a, b *leasing.Lease) int { return a.GrantedAt.Compare(b.GrantedAt) }).ID)
		}
	}
}

func (s *simulation) checkNoCapacityLost() {
	for leases := s.Leases(); len(leases) > 0; leases = s.Leases() {
		s.release(leases[len(leases)-1].ID)
	}
	// Hosts 0 to 3 run 2, 1, 2 and 3 virtual devices, and host 0 has the phone.
	want := 8 + 1
	if s.limits.MaxVirtual > 0 {
		want = s.limits.MaxVirtual + 1
	}
	for range want {
		if id := s.ask("c", leasing.Selector{}); s.Lease(id).State != leasing.Active {
			s.t.Fatalf("capacity was lost: %s", s.Explain(s.Lease(id).Handle))
		}
	}
	s.expect(s.ask("c", leasing.Selector{}), "waiting")
}
