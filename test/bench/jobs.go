package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"net/http"
	"time"

	"github.com/device-relay/device-relay/test/badlink"
	"github.com/device-relay/device-relay/test/harness"
	"github.com/device-relay/device-relay/test/standin"
)

const app = "com.example.demo"

// workplace is a stand-in Android device that jobs reach through a contender.
type workplace struct {
	*rig
	device standin.Device
	config harness.JobConfig
}

// startWorkplace starts the pool, or "agent-device proxy" behind frp.
func (b *bench) startWorkplace(t harness.T, name string) workplace {
	w, macConfig := workplace{rig: &rig{name: name}}, harness.MacConfig{Android: 1}
	if name == ours {
		w.relay = startTLSRelay(t, harness.RelayConfig{})
		w.device = w.relay.startHost(t, w.through(t, w.relay.Addr, broadband()), macConfig).Android[0]
		client := plainClient(t, w.relay.Relay, harness.DefaultTenant)
		w.config = harness.JobConfig{URL: client.URL, Token: client.Token}
		return w
	}
	mac, backend, token := harness.NewMac(t, macConfig), b.freeAddr(t), rand.Text()
	harness.Start(t, harness.Command{
		Args: []string{harness.Node(t), mac.AgentDevice(), "proxy", "--port", portOf(backend), "--daemon-auth-token", token},
		Env:  mac.Env(), Dir: mac.Home,
	})
	b.startPeer(t, w.rig, backend, broadband())
	w.device, w.config = mac.Android[0], harness.JobConfig{URL: "http://" + w.addr, Token: token}
	harness.Eventually(t, "the proxy to answer", func() bool {
		reply, err := harness.Client{URL: w.config.URL}.Send(context.Background(), http.MethodGet, "/health", nil)
		return err == nil && reply.Status == http.StatusOK
	})
	return w
}

func (w workplace) connect(t harness.T) *harness.Job {
	job := harness.NewJob(t, w.config)
	job.Connect(t, harness.Profile{Platform: "android"})
	return job
}

func (w workplace) install(t harness.T, job *harness.Job, build harness.Build) {
	if job.Run(t, "install", build.ID, build.Path); w.device.Build(build.ID) != build.Sum {
		t.Fatalf("%s: the device has another build", w.name)
	}
}

// job is a short one, from connect to disconnect.
func (w workplace) job(t harness.T, build harness.Build) {
	job := w.connect(t)
	w.install(t, job, build)
	job.Run(t, "open", app)
	job.Run(t, "snapshot")
	job.Run(t, "press", `label="Tap me"`)
	if job.Run(t, "screenshot", "screen.png"); !bytes.Equal(job.Read(t, "screen.png"), w.device.Screenshot()) {
		t.Fatalf("%s: the screenshot is not the device's", w.name)
	}
	job.Run(t, "close")
	job.Run(t, "disconnect")
}

func measureJobs(b *bench, t harness.T) {
	small, large := harness.APK(t, app, scaled(b, int64(10e6))), harness.APK(t, app, scaled(b, int64(100e6)))
	var places []workplace
	for _, name := range b.contenders(frp, ours) {
		places = append(places, b.startWorkplace(t, name))
	}
	for _, which := range []string{"a whole job with a new 10 MB build", "the same job again"} {
		for _, w := range places {
			harness.Check(t, b.interrupted.Err())
			b.record(measure{name: which + ", s"}, w.name, timed(func() { w.job(t, small) }).Seconds())
		}
	}
	jobs := map[string]*harness.Job{}
	for _, w := range places {
		jobs[w.name] = w.connect(t)
		jobs[w.name].Run(t, "open", "com.android.settings")
	}
	for range 3 * b.rounds {
		for _, w := range places {
			b.record(measure{name: "snapshot, ms"}, w.name, millis(timed(func() { jobs[w.name].Run(t, "snapshot") })))
		}
	}
	for _, row := range []measure{{name: "first install of 100 MB", goal: "no slower"}, {name: "second install of 100 MB", goal: "10x"}} {
		for _, w := range places {
			harness.Check(t, b.interrupted.Err())
			sent := w.link.Bytes(badlink.Down)
			b.record(measure{name: row.name + ", s", goal: row.goal}, w.name, timed(func() { w.install(t, jobs[w.name], large) }).Seconds())
			b.record(measure{name: row.name + ", KB sent to the host"}, w.name, float64(w.link.Bytes(badlink.Down)-sent)/1e3)
		}
	}
	for _, w := range places {
		if w.name == ours {
			b.timeHandovers(t, w, jobs[ours])
		}
	}
}

// timeHandovers measures from one job's release until the next one's first command has answered.
func (b *bench) timeHandovers(t harness.T, w workplace, holder *harness.Job) {
	for range b.rounds {
		next := w.connect(t)
		opening := next.Start(t, "open", "com.android.settings")
		harness.Eventually(t, "the next job to queue", func() bool {
			return len(harness.AdminJSON[[]struct{}](t, w.relay.Relay, "queue", "list")) == 1
		})
		began := time.Now()
		holder.Run(t, "disconnect")
		opening.Succeed(t)
		b.record(measure{name: "from disconnect until the next job's open has answered, s"}, ours, time.Since(began).Seconds())
		holder = next
	}
	holder.Run(t, "disconnect")
}
