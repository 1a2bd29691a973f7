package files

import (
	"bytes"
	"testing"
	"testing/synctest"
)

// The host has kept more of a build than the relay, which lost its own copy.
func TestAPushWaitsForTheUploadToCatchUpWithTheHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, 8*mib)
		id, data := sample("acme", 1, 1000)
		file, err := f.create(id)
		f.check(err)
		defer file.close()
		var pushed bytes.Buffer
		sent := make(chan error, 1)
		go func() { sent <- file.send(t.Context(), &pushed, 600) }()
		for _, end := range []int{100, 600, 1000} {
			synctest.Wait()
			f.check(f.write(id, bytes.NewReader(data[:end]), 0))
		}
		f.check(<-sent)
		if !bytes.Equal(pushed.Bytes(), data[600:]) {
			t.Errorf("pushed %d bytes that are not the last 400", pushed.Len())
		}
	})
}
