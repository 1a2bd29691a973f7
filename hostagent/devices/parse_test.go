package devices

import (
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

func idsOf(sorts []sort) (ids []string) {
	for _, s := range sorts {
		ids = append(ids, s.offer.ID)
	}
	return ids
}

func TestTheNewestPlainIPhoneComesFirst(t *testing.T) {
	types := func(names ...string) (all []simulatorType) {
		for _, name := range names {
			all = append(all, simulatorType{Name: name})
		}
		return all
	}
	got := idsOf(sortsOfRuntimes([]simulatorRuntime{
		{iosRuntimePrefix + "9-3", "9.3", true, types("iPhone 6s")},
		{iosRuntimePrefix + "27-0", "27.0", false, types("iPhone 18")},
		{"com.apple.CoreSimulator.SimRuntime.watchOS-26-1", "26.1", true, types("Apple Watch Ultra 3")},
		{iosRuntimePrefix + "26-1", "26.1", true, types("iPad Pro 13-inch (M5)", "iPhone SE (3rd generation)", "iPhone 8", "iPhone 17 Pro", "iPhone 17e", "iPhone 17")},
		{iosRuntimePrefix + "26-1", "26.1", true, types("iPhone 17")},
	}))
	want := []string{
		"iphone-17-ios-26.1", "iphone-17e-ios-26.1", "iphone-17-pro-ios-26.1", "iphone-8-ios-26.1",
		"iphone-se-3rd-generation-ios-26.1", "ipad-pro-13-inch-m5-ios-26.1", "iphone-6s-ios-9.3",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

func TestTheNewestReleasedPhoneImageComesFirst(t *testing.T) {
	sdk := fstest.MapFS{}
	for dir, properties := range map[string]string{
		"android-30/default/x86":                    "AndroidVersion.ApiLevel=30",
		"android-30/default/x86_64":                 "AndroidVersion.ApiLevel=30",
		"android-36.1/google_apis_playstore/x86_64": "AndroidVersion.ApiLevel=36.1\r\n",
		"android-36/google_apis/x86_64":             "#comment\nAndroidVersion.ApiLevel = 36\n",
		"android-37/google_apis/arm64-v8a":          "AndroidVersion.ApiLevel=37",
		"android-37/android-wear/x86_64":            "AndroidVersion.ApiLevel=37",
		"android-37/android-tv/x86_64":              "AndroidVersion.ApiLevel=37",
		"android-38/google_apis/x86_64":             "",
		"android-Next/google_apis/x86_64":           "AndroidVersion.ApiLevel=37\nAndroidVersion.CodeName=Next",
	} {
		sdk["system-images/"+dir+"/source.properties"] = &fstest.MapFile{Data: []byte(properties)}
	}
	sorts := sortsOfImages(sdk, []string{"x86_64", "x86"})
	want := []string{"android-36-google_apis", "android-36.1-google_apis_playstore", "android-30-default", "android-next-google_apis", "android-37-android-tv"}
	if !slices.Equal(idsOf(sorts), want) {
		t.Fatalf("got %q\nwant %q", idsOf(sorts), want)
	}
	if sorts[2].system != "system-images;android-30;default;x86_64" || sorts[1].offer.APILevel != 36 || sorts[4].offer.Target != "tv" {
		t.Errorf("got %+v", sorts)
	}
}

func TestCapacityFollowsCoresAndMemory(t *testing.T) {
	for _, c := range []struct{ cores, gib, want int }{{1, 0, 1}, {8, 8, 1}, {10, 16, 3}, {12, 64, 6}} {
		if got := capacityOf(c.cores, uint64(c.gib)<<30); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestAComplaintIsNoListOfApps(t *testing.T) {
	if ids, err := parsePackages("package:android\r\npackage:com.example.a_b\r\n\r\n"); err != nil || !slices.Equal(ids, []string{"android", "com.example.a_b"}) {
		t.Errorf("got %q, %v", ids, err)
	}
	for _, output := range []string{"Error: Could not access the Package Manager.  Is the system running?", "package:a b", "[]"} {
		_, androidErr := parsePackages(output)
		_, iosErr := parseSimulatorApps(output, everyApp)
		if androidErr == nil || iosErr == nil {
			t.Errorf("%q: got %v and %v", output, androidErr, iosErr)
		}
	}
}

// A package's name goes to the device's shell, so it must be one plain word.
func FuzzParsePackages(f *testing.F) {
	f.Add("package:com.example\r\nWARNING: linker: old\npackage:a'b")
	f.Fuzz(func(t *testing.T, output string) {
		ids, _ := parsePackages(output)
		for _, id := range ids {
			if id == "" || strings.ContainsAny(id, " \t\r\n;&|$`'\"<>()*-") || !strings.Contains(output, "package:"+id) {
				t.Errorf("read %q", id)
			}
		}
	})
}

func FuzzSortsOfImages(f *testing.F) {
	f.Add("AndroidVersion.ApiLevel=36.1\n", "iPhone 16e")
	f.Fuzz(func(t *testing.T, properties, model string) {
		sdk := fstest.MapFS{"system-images/android-36/default/x86/source.properties": {Data: []byte(properties)}}
		runtimes := []simulatorRuntime{{iosRuntimePrefix, properties, true, []simulatorType{{Name: model}, {Name: "iPhone 8"}}}}
		for _, s := range slices.Concat(sortsOfImages(sdk, []string{"x86"}), sortsOfRuntimes(runtimes)) {
			if s.offer.ID == "" || strings.ContainsAny(s.offer.ID, " /,\n") || s.offer.APILevel < 0 {
				t.Errorf("offers %+v", s.offer)
			}
		}
	})
}
