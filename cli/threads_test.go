package cli

import (
	"runtime"
	"testing"
)

func TestAllThreadsRunUntilTheLastTransferEnds(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	expect := func(when string, want int) {
		t.Helper()
		if got := runtime.GOMAXPROCS(0); got != want {
			t.Errorf("%s: %d threads, want %d", when, got, want)
		}
	}
	threads := useOneThread()
	expect("at the start", 1)
	first, second := threads.widen(), threads.widen()
	first()
	expect("with one transfer left", 4)
	second()
	expect("after both", 1)
}
