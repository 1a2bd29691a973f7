package broker_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/device-relay/device-relay/leasing"
	"github.com/device-relay/device-relay/protocol"
	"github.com/device-relay/device-relay/relay/store"
	"github.com/device-relay/device-relay/relay/store/storetest"
)

// BenchmarkAllocate times grants on SQLite, with their commits, in a pool that has
// ten waiters for each host. Every host has a phone, of one of 100 models, that
// is taken; every tenth also has a free emulator. No two waiters are alike: each
// tenant waits once for each model.
func BenchmarkAllocate(b *testing.B) {
	for _, hosts := range []int{1_000, 10_000} {
		b.Run(fmt.Sprintf("hosts=%d", hosts), func(b *testing.B) {
			r := crowdedPool(b, hosts)
			var took []time.Duration
			var held []*leasing.Lease
			for b.Loop() {
				started := time.Now()
				held = append(held, r.allocate(0))
				took = append(took, time.Since(started))
				// If one host got every lease, the limit on its reports would set the pace.
				if len(held) > 50 {
					_, err := r.End(r.ctx, held[0].Handle, leasing.CauseReleased, "test")
					succeed(b, err)
					held = held[1:]
				}
			}
			slices.Sort(took)
			b.ReportMetric(took[len(took)/2].Seconds()*1000, "p50-ms")
			b.ReportMetric(took[len(took)*99/100].Seconds()*1000, "p99-ms")
		})
	}
}

func crowdedPool(b *testing.B, hosts int) *replica {
	b.Helper()
	r := start(b, storetest.Open(b, store.Config{DataDir: b.TempDir()}), func(l *leasing.Limits) { l.MaxWaiters = 11 * hosts })
	const models = 100
	model := func(i int) string { return fmt.Sprint("Phone ", i%models) }
	var callers sync.WaitGroup
	for i := range hosts {
		callers.Go(func() {
			devices := []protocol.Device{{ID: "phone", Name: model(i), Platform: protocol.PlatformAndroid, Target: "mobile", Kind: protocol.KindPhysical}}
			if i%10 == 0 {
				devices = append(devices, emulators("e1")...)
			}
			r.addHost(fmt.Sprint("mac-", i), devices)
		})
	}
	callers.Wait()
	r.awaitHosts(hosts)

	ctx, leave := context.WithCancel(r.ctx)
	b.Cleanup(func() {
		r.stop()
		leave()
		callers.Wait()
	})
	for i := range 11 * hosts {
		callers.Go(func() {
			wanted := request(fmt.Sprint("tenant-", i/models), 0)
			wanted.Selector.Name = model(i)
			_, _, _ = r.Allocate(ctx, wanted, time.Hour)
		})
	}
	for settled := false; !settled; time.Sleep(time.Second) {
		leases := r.Leases()
		settled = len(leases) == 11*hosts && !slices.ContainsFunc(leases, func(l *leasing.Lease) bool { return l.State == leasing.Reserving })
	}
	return r
}
