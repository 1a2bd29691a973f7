package files

import "testing"

func TestSlotsFollowAMemoryCap(t *testing.T) {
	s, err := New(Config{Dir: t.TempDir(), Memory: 256 << 20})
	if err != nil {
		t.Fatal(err)
	}
	defer s.dirLock.Close()
	for from, want := range map[*slots]int{s.uploads: 8, s.downloads: 4, s.largeDownloads: 1} {
		for _, owner := range []string{"acme", "beta"} {
			taken := 0
			for _, ok := from.tryTake(owner); ok; _, ok = from.tryTake(owner) {
				taken++
			}
			if taken != want {
				t.Errorf("%s got %d slots, want %d", owner, taken, want)
			}
		}
	}
}
